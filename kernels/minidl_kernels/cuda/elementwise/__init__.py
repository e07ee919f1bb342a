"""Formulas, sums, pooling and indexing: the kernels whose speed is limited by memory."""
