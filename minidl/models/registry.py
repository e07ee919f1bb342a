"""The ready-made networks by name, with what the command line needs to know of each."""

import inspect
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from minidl.nn import Module

Builder = TypeVar("Builder", bound=Callable[..., Module])


class ReadyMade(NamedTuple):
    build: Callable[..., Module]  # (classes, *, input_shape) -> the network
    photo_size: int  # the side to which photos are resized for it

    @property
    def has_pretrained_weights(self) -> bool:
        return "pretrained" in inspect.signature(self.build).parameters


READY_MADE: dict[str, ReadyMade] = {}


def pretrained_names() -> list[str]:
    return sorted(name for name, model in READY_MADE.items() if model.has_pretrained_weights)


def ready_made(photo_size: int) -> Callable[[Builder], Builder]:
    def register(build: Builder) -> Builder:
        READY_MADE[build.__name__] = ReadyMade(build, photo_size)
        return build

    return register
