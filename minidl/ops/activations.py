"""Non-linear functions. Each gradient is written in terms of the output, which is kept anyway."""

from typing import Any

import numpy as np

from minidl.autograd import Gradients, Op
from minidl.errors import ShapeError
from minidl.ops import fusion
from minidl.probabilities import Probabilities
from minidl.tensor import Tensor, adopt, apply, as_tensor
from minidl_kernels import Activation, Array


def logistic(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))  # if exp overflows to inf, this is still right


RELU = Activation("relu", lambda x: np.maximum(x, 0), lambda grad, y: np.where(y <= 0, 0, grad))
TANH = Activation("tanh", np.tanh, lambda grad, y: grad * (1 - y * y))
SIGMOID = Activation("sigmoid", logistic, lambda grad, y: grad * y * (1 - y))


class Activate(Op):
    def __init__(self, activation: Activation) -> None:
        self.activation = activation

    @property
    def name(self) -> str:
        return self.activation.name

    def forward(self, x: Array) -> Array:
        self.y = self.backend.map(self.activation.forward, x)
        return self.y

    def backward(self, grad: Array) -> Gradients:
        return [self.backend.map(self.activation.backward, grad, self.y)]


class LogSoftmax(Op):
    def forward(self, x: Array) -> Array:
        self.y = self.backend.log_softmax(x)
        return self.y

    def backward(self, grad: Array) -> Gradients:
        total = self.backend.sum(grad, (grad.ndim - 1,))
        return [self.backend.map(_log_softmax_grad, grad, self.y, total)]


def _log_softmax_grad(grad: Any, y: Any, total: Any) -> Any:
    return grad - np.exp(y) * total


class Softmax(Op):
    def forward(self, x: Array) -> Array:
        _, powers, total = self.backend.softmax_terms(x)
        self.y = self.backend.map(np.divide, powers, total)
        return self.y

    def backward(self, grad: Array) -> Gradients:
        total = self.backend.sum(self.backend.map(np.multiply, grad, self.y), (grad.ndim - 1,))
        return [self.backend.map(_softmax_grad, grad, self.y, total)]


def _softmax_grad(grad: Any, y: Any, total: Any) -> Any:
    return y * (grad - total)


def relu(x: Any) -> Tensor:
    """max(x, 0)"""
    return _activate(RELU, as_tensor(x))


def tanh(x: Any) -> Tensor:
    """Squash into -1..1."""
    return _activate(TANH, as_tensor(x))


def sigmoid(x: Any) -> Tensor:
    """1 / (1 + exp(-x))"""
    x = as_tensor(x)
    return _remember_logits(_activate(SIGMOID, x), "sigmoid", x)


def softmax(x: Any) -> Tensor:
    """Turn scores along the last axis into probabilities that sum to 1."""
    x = _scores(x)
    return _remember_logits(apply(Softmax(), x), "softmax", x)


def log_softmax(x: Any) -> Tensor:
    """The logarithm of `softmax`, finite even where that rounds to 0."""
    return apply(LogSoftmax(), _scores(x))


def _activate(activation: Activation, x: Tensor) -> Tensor:
    return fusion.extend(Activate(activation), x.shape, x, activation=activation)


def _scores(x: Any) -> Tensor:
    scores = as_tensor(x)
    if not scores.shape or not scores.shape[-1]:
        raise ShapeError(f"softmax needs scores along the last axis, got shape {scores.shape}")
    return scores


def _remember_logits(y: Tensor, function: str, x: Tensor) -> Tensor:
    logits = adopt(x._value, x.device)  # as of now, whatever is assigned to x later
    logits.node = x.node if y.requires_grad else None
    y.probabilities = Probabilities(function, logits)
    return y
