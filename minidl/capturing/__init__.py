"""Replay a step on the GPU without running its Python."""

from minidl.capturing.captured import Captured, capture

__all__ = ["Captured", "capture"]
