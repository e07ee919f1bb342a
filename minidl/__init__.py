"""minidl: a small, readable and fast deep-learning engine for convolutional networks."""

from minidl import accel, data, explain, models, nn, optim, plots, training
from minidl.accel import fusion
from minidl.accel.capturing import capture
from minidl.core import hooks
from minidl.core.graph import no_grad
from minidl.core.tensor import Tensor
from minidl.dlpack import from_dlpack
from minidl.errors import CaptureError, ShapeError, TraceError
from minidl.explain.drawing import keep_small_values
from minidl.gradcheck import gradcheck
from minidl.graphs.tracing import trace
from minidl.onnx.exporting.writing import export
from minidl.onnx.loading import load
from minidl.ops import numpy_functions, probabilities
from minidl.ops.activations import relu, sigmoid, tanh
from minidl.ops.batch_norm import batch_norm
from minidl.ops.conv_transpose import conv_transpose2d
from minidl.ops.convolution import conv2d
from minidl.ops.dense import dense
from minidl.ops.distances import mae, mse
from minidl.ops.dropout import dropout
from minidl.ops.function import Function
from minidl.ops.im2col import col2im, im2col
from minidl.ops.layer_norm import group_norm, layer_norm
from minidl.ops.losses import binary_cross_entropy, cross_entropy
from minidl.ops.modern_activations import gelu, hard_sigmoid, hard_swish, leaky_relu, relu6, silu
from minidl.ops.pooling import avg_pool2d, max_pool2d
from minidl.ops.resampling import upsample2d
from minidl.ops.selection import maximum, minimum, where
from minidl.ops.shaping import concatenate, flatten, pad, split, stack
from minidl.ops.softmax import log_softmax, softmax
from minidl.runtime import numpy_calls
from minidl.runtime.devices import set_backend, set_threads, use_backend
from minidl.runtime.randomness import seed
from minidl.saving import save
from minidl.training import evaluate, fit, predict, profile, summary

# All that every op passes through. Fusion is innermost, since it may put the op off.
if accel.enabled:
    hooks.install(fusion.fuse)
hooks.install(probabilities.track)
hooks.install(keep_small_values)
numpy_calls.DIFFERENTIABLE.update(numpy_functions.TABLE)

__all__ = [
    "CaptureError",
    "Function",
    "ShapeError",
    "Tensor",
    "TraceError",
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy",
    "capture",
    "col2im",
    "concatenate",
    "conv2d",
    "conv_transpose2d",
    "cross_entropy",
    "data",
    "dense",
    "dropout",
    "evaluate",
    "explain",
    "export",
    "fit",
    "flatten",
    "from_dlpack",
    "gelu",
    "gradcheck",
    "group_norm",
    "hard_sigmoid",
    "hard_swish",
    "im2col",
    "layer_norm",
    "leaky_relu",
    "load",
    "log_softmax",
    "mae",
    "max_pool2d",
    "maximum",
    "minimum",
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
    "relu6",
    "save",
    "seed",
    "set_backend",
    "set_threads",
    "sigmoid",
    "silu",
    "softmax",
    "split",
    "stack",
    "summary",
    "tanh",
    "trace",
    "training",
    "upsample2d",
    "use_backend",
    "where",
]
