"""Optimizers. Each is some named state for every weight, and one rule that updates both."""

from minidl.optim.adaptive import Adam, AdamW, RMSprop, Rprop
from minidl.optim.base import SGD, Optimizer
from minidl.optim.clipping import clip_grad_norm

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "Rprop", "clip_grad_norm"]
