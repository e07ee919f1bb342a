"""Every differentiable op, as a strategy that draws one valid call of it and PyTorch's equivalent.

A new op needs one entry in `CALLS` to be checked against finite differences and against PyTorch.
"""

import math

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import minidl as md
from minidl.ops.modern_activations import erf
from tests.ops.calls import (
    BIG,
    Call,
    activation,
    along_axis,
    batch_norm,
    binary,
    binary_cross_entropy,
    broadcast,
    col2im,
    conv,
    conv_block,
    conv_transpose,
    cross_entropy,
    dense,
    group_norm,
    im2col,
    index,
    join,
    layer_norm,
    pad,
    pad_with_pixels,
    pool,
    reduction,
    shapes,
    spread,
    transpose,
    unary,
    upsample,
)

MATRICES = npst.mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2, max_side=5)

CALLS = {
    "add": binary(lambda a, b: a + b),
    "subtract": binary(lambda a, b: a - b),
    "multiply": binary(lambda a, b: a * b),
    "divide": binary(lambda a, b: a / b, positive=True),
    "power": binary(lambda a, b: a**b, positive=True),
    "with numbers": unary(lambda x: (2 - x) * 3 + 1 / x + 2**x - x**-1.5 / 4, positive=True),
    "square and cube": unary(lambda x: -(x**2) + x**3),
    "abs": unary(abs),
    "exp": unary(lambda x: x.exp()),
    "log": unary(lambda x: x.log(), positive=True),
    "sqrt": unary(lambda x: x.sqrt(), positive=True),
    "matmul": MATRICES.map(lambda pair: Call(lambda a, b: a @ b, None, pair.input_shapes)),
    "sum": reduction("sum", "sum"),
    "mean": reduction("mean", "mean"),
    "max": reduction("max", "amax"),
    "min": reduction("min", "amin"),
    "var": spread("var"),
    "std": spread("std"),
    "clip": unary(lambda x: x.clip(-0.5, 0.7) + x.clip(0.1) + x.clip(None, 0.2)),
    "clip to tensors": broadcast(
        lambda x, low, high: x.clip(low, high),
        lambda torch, *three: torch.clip(*torch.broadcast_tensors(*three)),
        3,
    ),
    "maximum": broadcast(md.maximum, lambda torch, a, b: torch.maximum(a, b), 2),
    "minimum": broadcast(md.minimum, lambda torch, a, b: torch.minimum(a, b), 2),
    "where": broadcast(
        lambda a, b: md.where((a > 0) & ~(b > 1) | (b < -1), a, b),
        lambda torch, a, b: torch.where((a > 0) & ~(b > 1) | (b < -1), a, b),
        2,
    ),
    "squeeze": unary(lambda x: x[None].squeeze(0).squeeze()),
    "split": unary(
        lambda x: md.concatenate(md.split(x, [1, 3], -1)[::-2], -1),
        lambda torch, x: torch.cat(torch.tensor_split(x, [1, 3], -1)[::-2], -1),
        least=1,
    ),
    "pad with pixels": pad_with_pixels(),
    "upsample2d": upsample(),
    "conv_transpose2d": conv_transpose(),
    "layer_norm": layer_norm(),
    "group_norm": group_norm(),
    "reshape": unary(lambda x: x.reshape(1, -1)),
    "transpose": transpose(),
    "index": index(),
    "flatten": unary(md.flatten, lambda torch, x: x.reshape(len(x), -1), least=1),
    "pad": pad(),
    "concatenate": join("concatenate", [2, 1, 3]),
    "stack": join("stack", [2, 2, 2]),
    "relu": unary(md.relu, lambda torch, x: x.relu()),
    "tanh": unary(md.tanh, lambda torch, x: x.tanh()),
    "sigmoid": unary(md.sigmoid, lambda torch, x: x.sigmoid()),
    "relu6": activation("relu6", "relu6"),
    "leaky_relu": activation("leaky_relu", "leaky_relu"),
    "leaky_relu with a slope": activation("leaky_relu", "leaky_relu", -0.2),
    "silu": activation("silu", "silu"),
    "gelu": activation("gelu", "gelu"),
    "erf": unary(erf, lambda torch, x: torch.erf(x)),
    "hard_sigmoid": activation("hard_sigmoid", "hardsigmoid"),
    "hard_swish": activation("hard_swish", "hardswish"),
    "softmax": along_axis("softmax"),
    "log_softmax": along_axis("log_softmax"),
    "dense": dense(),
    "conv2d": conv(),
    "conv block": conv_block(),
    "im2col": im2col(),
    "col2im": col2im(),
    "max_pool2d": pool("max_pool2d", -math.inf),
    "avg_pool2d": pool("avg_pool2d", 0),
    "batch_norm in training": batch_norm(True),
    "batch_norm in evaluation": batch_norm(False),
    "cross_entropy": cross_entropy(),
    "cross_entropy of softmax": cross_entropy(md.softmax),
    "cross_entropy of soft labels": cross_entropy(soft=True),
    "binary_cross_entropy": binary_cross_entropy(),
    "binary_cross_entropy of sigmoid": binary_cross_entropy(md.sigmoid),
    "mse": shapes().map(
        lambda shape: Call(md.mse, lambda torch, a, b: ((a - b) ** 2).mean(), [shape, shape])
    ),
    "mae": shapes().map(
        lambda shape: Call(md.mae, lambda torch, a, b: (a - b).abs().mean(), [shape, shape])
    ),
}


def resized(name, *choices):
    pairs = st.tuples(CALLS[name], st.sampled_from(choices))
    return pairs.map(lambda pair: pair[0]._replace(shapes=pair[1]))


# Calls that are large enough for a back end's own kernels.
UNARY = "with numbers", "square and cube", "abs", "exp", "log", "sqrt", "relu", "tanh", "sigmoid"
UNARY += "relu6", "leaky_relu", "silu", "gelu", "hard_sigmoid", "hard_swish"
BINARY = "add", "subtract", "multiply", "divide", "power", "maximum", "minimum", "where"
LARGE = {
    **{name: resized(name, [BIG]) for name in (*UNARY, "clip")},
    **{name: along_axis(name, BIG) for name in ("softmax", "log_softmax")},
    **{
        name: resized(name, [BIG, BIG], [BIG, (21,)], [(3, 143, 1), BIG], [BIG, (3, 1, 21)])
        for name in BINARY
    },
    "sum": reduction("sum", "sum", BIG),
    "mean": reduction("mean", "mean", BIG),
    "max": reduction("max", "amax", BIG),
    "min": reduction("min", "amin", BIG),
    "split": resized("split", [(3, 2500, 21)], [(9000, 5)]),
    "concatenate": st.sampled_from([1, 2]).map(
        lambda axis: Call(
            lambda *parts: md.concatenate(parts, axis),
            lambda torch, *parts: torch.cat(parts, axis),
            [BIG, BIG],
        )
    ),
    "var": spread("var", BIG),
    "std": spread("std", BIG),
    "upsample2d": upsample((3, 20, 17, 21)),
    "layer_norm": layer_norm((3, 300)),
    "group_norm": group_norm((5, 23, 19)),
    "batch_norm in training": batch_norm(True, (3, 3000)),
    "batch_norm in evaluation": batch_norm(False, (3, 3000)),
    "cross_entropy": cross_entropy(shape=(429, 21)),
    "binary_cross_entropy": binary_cross_entropy(shape=(429, 21)),
    "mse": resized("mse", [BIG, BIG]),
}
