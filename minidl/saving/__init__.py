"""Model files: safetensors, with everything but the weights as JSON in its metadata."""

from minidl.saving.files import read_file, write_file
from minidl.saving.model_files import load, pack, save, unpack

__all__ = ["load", "pack", "read_file", "save", "unpack", "write_file"]
