"""What `minidl bench` times: one layer from its options, or the layers of a model."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from minidl import nn
from minidl.cli.options import natural
from minidl.core import hooks
from minidl.core.arithmetic import MatMul
from minidl.core.graph import Op, no_grad
from minidl.core.tensor import Tensor
from minidl.models.registry import READY_MADE
from minidl.nn.module import per_input
from minidl.onnx.loading import is_onnx, load
from minidl.ops.conv_transpose import ConvTranspose2d
from minidl.ops.convolution import Conv2d
from minidl.ops.dense import Dense as DenseOp
from minidl.runtime.devices import use_backend
from minidl_kernels import Shape
from minidl_kernels.lab.problem import PLAIN, Convolution, Dense, Problem

Layers = dict[Problem, list[str]]  # each distinct problem, with the names of the layers that do it

DEFAULTS: dict[str, Any] = {"input": (28, 28, 64), "filters": 64, "size": (3, 3)}
SHAPE_OPTIONS = (*DEFAULTS, *PLAIN, "depthwise", "dense")
# What a sweep can vary: the option that it sets and, if that has several numbers, which of them.
SWEEPS: dict[str, tuple[str, Shape]] = {
    "batch": ("batch", ()),
    "side": ("input", (0, 1)),
    "channels": ("input", (2,)),
    "filters": ("filters", ()),
    "size": ("size", (0, 1)),
    **{name: (name, ()) for name in PLAIN},
    "inputs": ("dense", (0,)),
    "units": ("dense", (1,)),
}


def sweep(text: str) -> tuple[str, list[int]]:
    name, _, values = text.partition("=")
    if name not in SWEEPS or not values:
        raise argparse.ArgumentTypeError(
            f"expected NAME=N,N,... with one of {', '.join(SWEEPS)}, not {text!r}"
        )
    least = int(name != "padding")
    return name, list(dict.fromkeys(natural(value.strip(), least) for value in values.split(",")))


def problems(args: argparse.Namespace) -> dict[int | None, Layers]:
    """For each value of the sweep, or else for None."""
    given = {name: v for name in ("batch", *SHAPE_OPTIONS) if (v := vars(args)[name]) is not None}
    if args.size and len(args.size) > 2:
        raise ValueError("--size is N or HEIGHTxWIDTH")
    if args.dense and len(args.dense) != 2:
        raise ValueError("--dense is INPUTSxUNITS")
    if args.input and len(args.input) != 3 and args.model is None:
        raise ValueError("--input is HEIGHTxWIDTHxCHANNELS; for a dense layer, give --dense")
    _check_clashes(args, given)
    if args.model is None:
        defaults = {} if args.dense else DEFAULTS
        return {v: {_layer(**o): []} for v, o in _swept(args.sweep, defaults | given).items()}
    if args.sweep and args.sweep[0] == "side" and not args.input:
        given["input"] = _input_shapes(args.model, _open(args.model, None), None)[0]
    return {v: _of_model(args.model, **o) for v, o in _swept(args.sweep, given).items()}


def _check_clashes(args: argparse.Namespace, given: dict[str, Any]) -> None:
    asked = {name: f"--{name}" for name in given}
    if args.sweep:
        asked[SWEEPS[args.sweep[0]][0]] = f"{args.sweep[0]}, which --sweep varies"
    if args.model is not None:
        owner, its_own = args.model, set(SHAPE_OPTIONS) - {"input"}
    elif args.dense:
        owner, its_own = "--dense", set(SHAPE_OPTIONS) - {"dense"}
    elif "dense" in asked:
        raise ValueError(f"a sweep over {args.sweep[0]} needs --dense INPUTSxUNITS")
    else:
        owner, its_own = "--depthwise", {"filters", "groups"} if args.depthwise else set()
    if clash := [text for name, text in asked.items() if name in its_own]:
        raise ValueError(f"{owner} sets its own {clash[0]}: leave out one or the other")
    if args.model is not None and args.sweep and args.sweep[0] == "channels":
        raise ValueError(f"{owner} sets its own channels: sweep over batch or side")


def _swept(
    sweep: tuple[str, list[int]] | None, given: dict[str, Any]
) -> dict[int | None, dict[str, Any]]:
    if sweep is None:
        return {None: given}
    option, places = SWEEPS[sweep[0]]

    def changed(value: int) -> int | Shape:
        if not places:
            return value
        return tuple(value if i in places else n for i, n in enumerate(given[option]))

    return {value: given | {option: changed(value)} for value in sweep[1]}


def _layer(batch: int, dense: Shape = (), depthwise: bool = False, **options: Any) -> Problem:
    if dense:
        return Dense(batch, *dense)
    shape, size = (batch, *options.pop("input")), options.pop("size")
    if depthwise:
        options |= {"filters": shape[3], "groups": shape[3]}
    return Convolution(shape, size=(size[0], size[-1]), **options)


def _of_model(name: str, batch: int, input: Shape | None = None) -> Layers:
    model = _open(name, input)
    return layers_of(model, [(batch, *shape) for shape in _input_shapes(name, model, input)])


def _open(name: str, shape: Shape | None) -> nn.Module:
    """Only the shapes matter, so a ready-made network needs no pretrained weights."""
    if name in READY_MADE and not Path(name).is_file():
        if shape and len(shape) != 3:
            raise ValueError(f"--input is HEIGHTxWIDTHxCHANNELS for {name}")
        options: dict[str, Any] = {"input_shape": shape} if shape else {}
        return READY_MADE[name].build(**options)
    if (not name or name.isidentifier()) and not Path(name).is_file():
        raise FileNotFoundError(f"{name!r} is neither a file nor one of {', '.join(READY_MADE)}")
    try:
        model: nn.Module = load(name, input_shape=shape if is_onnx(name) else None)
    except ValueError as error:  # here --size is the filters'
        raise ValueError(str(error).replace("--size 224", "--input 224x224x3")) from None
    return model


def _input_shapes(name: str, model: nn.Module, given: Shape | None) -> list[Shape]:
    if model.input_shape is None and given is None:
        raise ValueError(f"{name} does not record its input's size: give --input")
    own = list(per_input(model.input_shape))
    return own if given is None or is_onnx(name) else [given] * len(own)


def layers_of(model: nn.Module, input_shapes: Sequence[Shape]) -> Layers:
    """Watch the ops of one forward pass, so that it does not matter what code calls them."""
    names = {id(tensor): name.removesuffix(".weight") for name, tensor in model.state().items()}
    found: Layers = {}

    def note(run: hooks.Run, op: Op, inputs: Sequence[Any]) -> Tensor:
        result = run(op, inputs)
        if result.size and (problem := _problem_of(op, inputs, result)):
            number = 1 + sum(map(len, found.values()))
            found.setdefault(problem, []).append(names.get(id(inputs[1]), f"{op.name} #{number}"))
        return result

    quiet = np.errstate(all="ignore")  # a model may divide a blank image by its norm
    with model.evaluating(), no_grad(), use_backend("reference"), hooks.attached(note), quiet:
        model(*(np.zeros(shape, np.float32) for shape in input_shapes))
    return found


def _problem_of(op: Op, inputs: Sequence[Any], y: Tensor) -> Problem | None:
    if isinstance(op, Conv2d):
        return Convolution.of(inputs[0].shape, y.shape[3], op.window, op.groups)
    if isinstance(op, ConvTranspose2d):
        return Convolution.of(y.shape, inputs[0].shape[3], op.back_window, op.groups, True)
    if isinstance(op, DenseOp | MatMul) and inputs[1].ndim == 2:
        return Dense(y.size // y.shape[-1], *inputs[1].shape)
    return None
