"""Numba kernels, vectorised for the host. `backend.py` is the way in.

`products/` builds on `elementwise/`, and both on the compiler glue in `jit/`.
"""
