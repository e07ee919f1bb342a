"""Numba kernels, vectorised for the host. `backend.py` is the way in."""
