"""Formulas, sums, pooling and copies: the kernels whose speed is limited by memory."""
