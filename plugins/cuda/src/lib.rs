//! The CUDA backend as a loadable plugin.
