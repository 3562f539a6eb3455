"""The benchmark of the GPU kernels: see `command`."""
