//! A test backend that runs the portable GPU kernels on the host, one fiber per lane.
