//! One suite of operator tests for every back end. It is all in `tests/conformance`, and knows only the core traits.
//!
//! | Setting | Effect |
//! |---|---|
//! | `TILEHONE_TEST_DEVICE=cuda` | Tests the first GPU in place of the CPU |
//! | `TILEHONE_TEST_GUARDS=0` | Leaves out the guard bytes, so that a memory checker sees each buffer's true end |
//! | `TILEHONE_TEST_TRACE=1` | Names each call on stderr before it runs, to find one that hangs |
//! | `TILEHONE_SHARED` | The folder that holds `aiter/vectors`; those tests are ignored without it |
//! | `-- --ignored` | Runs the `huge` tests, which need up to 9 GB on a CPU and 18 GB on a GPU |
