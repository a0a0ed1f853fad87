//! The NVIDIA back end.
