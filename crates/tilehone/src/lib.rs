//! Low-precision kernels for LLM inference, tuned to the model being served.
