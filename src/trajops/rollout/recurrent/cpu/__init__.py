"""The CPU kernels of a layer."""
