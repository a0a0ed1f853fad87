//! One suite of operator tests for every back end.
