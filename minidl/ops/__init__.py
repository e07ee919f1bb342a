"""Differentiable functions, one file per family."""
