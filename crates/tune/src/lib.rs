//! Searches, verifies and times kernels on any back end.
