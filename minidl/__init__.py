"""minidl: a small, readable and fast deep-learning engine for convolutional networks."""

from minidl import data, explain, models, nn, optim, plots, training
from minidl.autograd import no_grad
from minidl.capturing import capture
from minidl.devices import set_threads, use_backend
from minidl.errors import CaptureError, ShapeError
from minidl.exchange import from_dlpack
from minidl.function import Function
from minidl.gradcheck import gradcheck
from minidl.ops.activations import log_softmax, relu, sigmoid, softmax, tanh
from minidl.ops.convolution import col2im, conv2d, im2col
from minidl.ops.dense import dense
from minidl.ops.dropout import dropout
from minidl.ops.losses import binary_cross_entropy, cross_entropy, mse
from minidl.ops.normalization import batch_norm
from minidl.ops.pooling import avg_pool2d, max_pool2d
from minidl.ops.shaping import concatenate, flatten, pad, stack
from minidl.randomness import seed
from minidl.saving import load, save
from minidl.tensor import Tensor
from minidl.training import evaluate, fit, predict, profile, summary

__all__ = [
    "CaptureError",
    "Function",
    "ShapeError",
    "Tensor",
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy",
    "capture",
    "col2im",
    "concatenate",
    "conv2d",
    "cross_entropy",
    "data",
    "dense",
    "dropout",
    "evaluate",
    "explain",
    "fit",
    "flatten",
    "from_dlpack",
    "gradcheck",
    "im2col",
    "load",
    "log_softmax",
    "max_pool2d",
    "models",
    "mse",
    "nn",
    "no_grad",
    "optim",
    "pad",
    "plots",
    "predict",
    "profile",
    "relu",
    "save",
    "seed",
    "set_threads",
    "sigmoid",
    "softmax",
    "stack",
    "summary",
    "tanh",
    "training",
    "use_backend",
]
