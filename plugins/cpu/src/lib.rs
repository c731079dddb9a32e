//! The CPU backend as a loadable plugin.
