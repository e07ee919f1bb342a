"""A model as ONNX nodes. `writing.py` is the way in, and `steps.py` has the table of converters."""
