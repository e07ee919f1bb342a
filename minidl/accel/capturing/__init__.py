"""Replay a step without running its Python."""

from minidl.accel.capturing.captured import Captured, capture

__all__ = ["Captured", "capture"]
