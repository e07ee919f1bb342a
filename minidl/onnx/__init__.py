"""ONNX to and from a traced graph. The `onnx` package is imported on first use."""
