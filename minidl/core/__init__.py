"""Tensors, their arithmetic, and the graph that gives gradients. Start with `graph.py`."""
