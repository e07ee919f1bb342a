"""minidl beside PyTorch and Keras: `python -m benchmarks`. docs/speed.md has the method."""
