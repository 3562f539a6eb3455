"""The CPU kernels for any steps, and for every best path. All their sums are float64."""
