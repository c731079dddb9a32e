//! End-to-end tests of the built command and plugins.
