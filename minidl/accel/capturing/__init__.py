"""Replay a step on the GPU without running its Python."""

from minidl.accel.capturing.captured import Captured, capture

__all__ = ["Captured", "capture"]
