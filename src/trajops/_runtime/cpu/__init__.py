"""Tools for writing CPU kernels. Importing them imports Numba, so only CPU bodies do, at first use."""

import numba

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set, and the kernels cannot run as Python")
