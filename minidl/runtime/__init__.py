"""Beneath tensors: storage and who may write to it, devices, and randomness."""
