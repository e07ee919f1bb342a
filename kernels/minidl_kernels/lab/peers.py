"""Other libraries as yardsticks, each at its best. They are optional, and imported on first use."""

import importlib
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from minidl_kernels import Array, threads
from minidl_kernels.cuda.runtime.launch import uses_tf32
from minidl_kernels.lab.problem import Arrays, Convolution, Problem
from minidl_kernels.lab.rung import Calls, evenly_padded, products

PACKAGES = {"torch": ["torch"], "onnxruntime": ["onnxruntime", "onnx"]}  # that each rung needs
OPSET, IR_VERSION = 17, 8


def missing() -> dict[str, str]:
    """The rungs that cannot run, with the reason."""
    absent = {rung: [p for p in needs if not find_spec(p)] for rung, needs in PACKAGES.items()}
    return {
        rung: f"needs {' and '.join(names)}: pip install {' '.join(names)}"
        for rung, names in absent.items()
        if names
    }


def pytorch(problem: Problem, arrays: Arrays) -> Calls:
    """Channels-last, with as many threads, at the same precision."""
    torch = importlib.import_module("torch")  # so that the type checker does not need it
    if not isinstance(arrays.x, np.ndarray) and not torch.cuda.is_available():
        raise NotImplementedError("this PyTorch cannot use the GPU")
    torch.set_num_threads(threads.count())
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = uses_tf32(), True
    torch.backends.cuda.matmul.allow_tf32 = uses_tf32()
    if isinstance(problem, Convolution):
        return evenly_padded(partial(_torch_convolution, torch), problem, arrays)
    return products(torch.mm, *map(torch.from_dlpack, arrays))


def _torch_convolution(torch: Any, problem: Convolution, arrays: Arrays) -> Calls:
    x, grad = (torch.from_dlpack(a).permute(0, 3, 1, 2) for a in (arrays.x, arrays.grad))
    w = torch.from_dlpack(arrays.w).permute(3, 2, 0, 1).clone(memory_format=torch.channels_last)
    geometry = problem.window.stride, problem.window.before, problem.window.dilation

    def gradient(which: int) -> Any:
        output_mask = [which == 0, which == 1, False]
        options = *geometry, False, [0, 0], problem.groups, output_mask
        return torch.ops.aten.convolution_backward(grad, x, w, None, *options)[which]

    def forward() -> Any:
        return torch.conv2d(x, w, None, *geometry, problem.groups)

    return {
        "forward": lambda: forward().permute(0, 2, 3, 1),
        "input-grad": lambda: gradient(0).permute(0, 2, 3, 1),
        "weight-grad": lambda: gradient(1).permute(2, 3, 1, 0),
    }


def onnx_runtime(problem: Problem, arrays: Arrays) -> Calls:
    """The forward pass as it runs inside a network: on packed weights, in the runtime's layout.

    The runtime's optimizer puts a conversion before and after a convolution, which in a network
    the neighbours cancel. So the optimized graph is cut in three, and only the middle is timed.
    """
    onnx = importlib.import_module("onnx")
    layer, x, w, y_axes = _onnx_layer(onnx.helper.make_node, problem, arrays)
    weights = [onnx.numpy_helper.from_array(w, "w")]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "optimized.onnx")
        _session([layer], weights, [onnx.helper.make_opsetid("", OPSET)], x.shape, file)
        optimized = onnx.load(file)
    nodes = list(optimized.graph.node)
    at = [n.op_type for n in nodes].index(layer.op_type)
    into_layout, compute, out_of_layout = (
        _session(part, optimized.graph.initializer, optimized.opset_import) if part else np.asarray
        for part in (nodes[:at], nodes[at : at + 1], nodes[at + 1 :])
    )
    x = into_layout(np.ascontiguousarray(x))

    def forward() -> Callable[[], Array]:
        y = compute(x)
        return lambda: out_of_layout(y).transpose(y_axes)

    return {problem.kernel_for("forward"): forward}


def _onnx_layer(
    make_node: Callable[..., Any], problem: Problem, arrays: Arrays
) -> tuple[Any, Array, Array, list[int]]:
    """A node, its input and weights in ONNX's layout, and its output's axes in our order."""
    if not isinstance(problem, Convolution):
        return make_node("MatMul", ["x", "w"], ["y"]), arrays.x, arrays.w, [0, 1]
    size, stride, dilation, before, after = window = problem.window
    options = {"kernel_shape": size, "strides": stride, "dilations": dilation}
    op, x = ("ConvTranspose", arrays.grad) if problem.transposed else ("Conv", arrays.x)
    if problem.transposed:  # the rows and columns that the last stride falls short of
        padded = np.add(before, after) + problem.x_shape[1:3]
        options["output_padding"] = ((padded - [window.span(0), window.span(1)]) % stride).tolist()
    node = make_node(op, ["x", "w"], ["y"], pads=before + after, group=problem.groups, **options)
    return node, x.transpose(0, 3, 1, 2), arrays.w.transpose(3, 2, 0, 1), [0, 2, 3, 1]


def _session(
    nodes: list[Any], weights: Any, opsets: Any, x_shape: Any = None, save_to: Path | None = None
) -> Callable[[Array], Array]:
    """A chain of nodes as a function. With `save_to`, it is optimized and written there."""
    onnx, runtime = importlib.import_module("onnx"), importlib.import_module("onnxruntime")
    x = onnx.helper.make_tensor_value_info(nodes[0].input[0], onnx.TensorProto.FLOAT, x_shape)
    y = onnx.helper.make_tensor_value_info(nodes[-1].output[0], onnx.TensorProto.FLOAT, None)
    used = [w for w in weights if any(w.name in node.input for node in nodes)]
    graph = onnx.helper.make_graph(nodes, "layer", [x], [y], used)
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads.count(), 3  # errors only
    if save_to:
        options.optimized_model_filepath = str(save_to)
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    name = x.name
    return lambda array: session.run(None, {name: array})[0]
