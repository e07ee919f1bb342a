"""A classifier in two parts, so that one of them can be kept and the other replaced."""

from typing import Any, Self

import numpy as np

from minidl import nn
from minidl.core.tensor import Tensor
from minidl.models.normalize import set_preprocessing
from minidl.nn.built_in import BuiltIn, built_in, is_built_in
from minidl.runtime.devices import use_backend


@built_in
class Classifier(BuiltIn):
    """A `backbone` that turns an image into features, and a `head` that scores the classes."""

    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        self.backbone, self.head = backbone, head

    def forward(self, x: Tensor) -> Any:
        return self.head(self.backbone(x))

    def child_names(self) -> list[str]:
        return ["backbone", "head"]

    def replace_head(self, classes: int) -> Self:
        """Start again with an untrained head for this many classes."""
        self.head = nn.Dense(classes).to(self.device).train(self.training)
        if self.input_shape:
            # Built-in layers learn their sizes from an empty batch too, which takes no time.
            samples = 0 if all(map(is_built_in, self.modules())) else 1
            with self.evaluating(), use_backend("reference"), nn.observe(None):
                features = self.backbone(np.zeros((samples, *self.input_shape), np.float32))
            self.head.build(features.shape[1:])
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "preprocessing":  # the backbone has to know, so as not to normalise twice
            set_preprocessing(self, value)
        if name == "head":
            self.classes = self.task = None  # they were the old head's
        super().__setattr__(name, value)
