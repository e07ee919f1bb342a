"""Every task in minidl, timed through its public API, with no settings but the thread count."""

from collections.abc import Callable
from importlib import metadata
from types import SimpleNamespace
from typing import Any

import numpy as np

import minidl as md
from benchmarks import newer_ops
from benchmarks.networks import (
    RPROP_STEPS,
    Array,
    Bypass,
    Conv,
    ConvTranspose,
    Dense,
    Dropout,
    Gate,
    GroupNorm,
    Layer,
    Network,
    Pool,
    ReflectPad,
    Residual,
    Upsample,
)
from benchmarks.tasks import WARM_UP, Job, Settings, Task
from minidl import data, nn, optim
from minidl.models.blocks import SqueezeExcitation
from minidl_kernels import get_backend

version = metadata.version("minidl")

LOSSES: dict[str, Callable[..., md.Tensor]] = {
    "cross_entropy": md.cross_entropy,
    "binary_cross_entropy": md.binary_cross_entropy,
    "squared_error": lambda z, y: ((z - y) ** 2).sum() / 2,
}
FUNCTIONS = SimpleNamespace(
    **{name: getattr(md.Tensor, name) for name in ("exp", "log", "sqrt", "sum", "mean", "max")},
    **{name: getattr(md, name) for name in ("relu", "tanh", "sigmoid", "softmax")},
    **{name: getattr(md.Tensor, name) for name in ("clip", "min", "var", "std")},
    **{name: getattr(md, name) for name in ("where", "maximum", "minimum", "split", "mae")},
    cross_entropy=md.cross_entropy,
    softmax_along=md.softmax,
    log_softmax_along=md.log_softmax,
)
PLAIN_LAYERS: dict[str, Callable[[], nn.Module]] = {
    "layer_norm": nn.LayerNorm,
    "batch_norm": nn.BatchNorm,
    "flatten": nn.Flatten,
    "global_pool": nn.GlobalAvgPool2D,
    "global_max_pool": nn.GlobalMaxPool2D,
}


def configure(settings: Settings) -> None:
    md.set_threads(settings.threads)


def device_seconds(work: Callable[[], object]) -> float:
    return get_backend("cuda").seconds(work)


def module(layer: Layer) -> Any:
    match layer:
        case Conv(filters, size, stride, padding, dilation, groups, bias):
            options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
            return nn.Conv2D(filters, size, use_bias=bias, **options)
        case Pool("max", size, stride, padding):
            return nn.MaxPool2D(size, stride=stride, padding=padding)
        case Pool(_, size, stride):
            return nn.AvgPool2D(size, stride=stride)
        case Dense(units):
            return nn.Dense(units)
        case Dropout(rate):
            return nn.Dropout(rate)
        case Residual(main, shortcut):
            side = nn.Sequential(*map(module, shortcut)) if shortcut else None
            return nn.Residual(nn.Sequential(*map(module, main)), side, activation="relu")
        case Bypass(main):
            return nn.Residual(nn.Sequential(*map(module, main)))
        case Gate(inner):
            return SqueezeExcitation(nn.Sequential(*map(module, inner)))
        case ConvTranspose(filters, size, stride, padding):
            return nn.ConvTranspose2D(filters, size, stride=stride, padding=padding)
        case Upsample(scale, mode):
            return nn.Upsample2D(scale, mode=mode)
        case ReflectPad(n):
            return lambda x: md.pad(x, [(0, 0), (n, n), (n, n), (0, 0)], mode="reflect")
        case GroupNorm(groups):
            return nn.GroupNorm(groups)
    return PLAIN_LAYERS[layer]() if layer in PLAIN_LAYERS else getattr(md, layer)


class ByHand(nn.Module):
    """A network as a hand-written `forward` has it: layers for weights, functions for the rest."""

    def __init__(self, network: Network) -> None:
        self.plan = network.layers
        self.weighted = [module(x) for x in self.plan if isinstance(x, Conv | Dense)]

    def forward(self, x: md.Tensor) -> md.Tensor:
        weighted = iter(self.weighted)
        for layer in self.plan:
            match layer:
                case Conv() | Dense():
                    x = next(weighted)(x)
                case Pool("max", size, stride):
                    x = md.max_pool2d(x, size, stride=stride)
                case Dropout(rate):
                    x = md.dropout(x, rate, training=self.training)
                case str():
                    x = getattr(md, layer)(x)
        return x


def build(task: Task, settings: Settings, model: nn.Module | None = None) -> nn.Module:
    if model is None:
        model = nn.Sequential(*map(module, task.network.layers))
    model.build(task.network.input_shape).to(settings.device)
    assign(model, task.weights)
    return model


def assign(model: nn.Module, weights: list[Array]) -> None:
    for parameter, values in zip(model.parameters(), weights):
        parameter.assign(values)


def optimizer_for(model: nn.Module, network: Network) -> Any:
    if network.optimizer == "momentum":
        return optim.SGD(model.parameters(), network.lr, momentum=0.9)
    if network.optimizer == "rprop":
        return optim.Rprop(model.parameters(), network.lr, step_sizes=RPROP_STEPS)
    rules = {"sgd": optim.SGD, "adam": optim.Adam, "rmsprop": optim.RMSprop}
    return rules[network.optimizer](model.parameters(), network.lr)


def trainer(model: nn.Module, network: Network, optimizer: Any = None) -> Callable[..., md.Tensor]:
    """A function that takes one training step on (x, y), and returns the loss."""
    optimizer, loss_of = optimizer or optimizer_for(model, network), LOSSES[network.loss]

    def step(x: Any, y: Any) -> md.Tensor:
        optimizer.zero_grad()
        loss = loss_of(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def overwrite(tensor: md.Tensor, values: Array) -> None:
    """In place. After `assign`, the next replay would copy the values home, and be timed at it."""
    tensor.backend.overwrite(tensor.writable_array(), values)


def start_over(optimizer: Any) -> None:
    optimizer.steps = [0] * len(optimizer.steps)
    for state in optimizer.state:
        for name, tensor in state.items():
            overwrite(tensor, np.full(tensor.shape, optimizer.initial_state[name], tensor.dtype))


def train(task: Task, settings: Settings) -> Job:
    model, weights = build(task, settings), task.weights
    optimizer, parameters = optimizer_for(model, task.network), model.parameters()
    step = trainer(model, task.network, optimizer)
    # Class numbers stay on the host, where the loss checks them.
    batches = [
        [md.Tensor(a, device=settings.device if a.dtype.kind == "f" else "cpu") for a in pair]
        for pair in task.batches
    ]
    if settings.captured:
        step = md.capture(step)

    def reset() -> None:
        for parameter, values in zip(parameters, weights):
            overwrite(parameter, values)

    def warm_up() -> None:
        for i in range(WARM_UP * settings.captured):
            step(*batches[i % len(batches)])
        reset()
        start_over(optimizer)

    return Job(
        lambda i: step(*batches[i % len(batches)]),
        lambda loss: [loss.item(), *(parameter.numpy() for parameter in parameters)],
        reset,
        lambda: [parameter.detach() for parameter in parameters],  # does any work put off
        warm_up,
    )


def infer(task: Task, settings: Settings) -> Job:
    if settings.device != "cpu":
        return infer_on_gpu(task, settings)
    model, batches = build(task, settings).eval(), [x for x, _ in task.batches]

    def step(i: int) -> Array:
        x = batches[i % len(batches)]
        return md.predict(model, x, batch_size=len(x)).outputs

    return Job(step, lambda scores: [scores], warm_up=lambda: list(map(step, range(WARM_UP))))


def infer_on_gpu(task: Task, settings: Settings) -> Job:
    """Not through `md.predict`, which would add copies to and from the host that no peer makes."""
    model = build(task, settings).eval()
    batches = [md.Tensor(x, device=settings.device) for x, _ in task.batches]
    forward = md.capture(model) if settings.captured else model

    def step(i: int) -> md.Tensor:
        with md.no_grad():
            scores: md.Tensor = forward(batches[i % len(batches)])
        return scores.detach()  # does any work that was put off

    return Job(step, lambda y: [y.numpy()], warm_up=lambda: list(map(step, range(WARM_UP))))


def differentiate(function: Callable[..., Any], arrays: Any, parameters: list[md.Tensor]) -> Job:
    """Time `function` on all arrays but the last, and its gradients given the last."""
    inputs = [md.Tensor(array, requires_grad=array.dtype.kind == "f") for array in arrays[:-1]]
    grad, leaves = md.Tensor(arrays[-1]), inputs + parameters

    def step(_: int) -> list[Array]:
        for leaf in leaves:
            leaf.grad = None
        y = function(*inputs)
        value = y.numpy()
        y.backward(grad)
        return [value, *(np.asarray(leaf.grad) for leaf in leaves if leaf.grad is not None)]

    return Job(step, list)


def layer(task: Task, settings: Settings) -> Job:
    model = build(task, settings)
    return differentiate(model, task.batches[0], model.parameters())


def expression(task: Task, settings: Settings) -> Job:
    function = newer_ops.expression(task.expression)
    return differentiate(lambda a, b: function(FUNCTIONS, a, b), task.batches[0], [])


def fitting(task: Task, settings: Settings, dataset: Callable[[], Any]) -> Job:
    model = build(task, settings)
    options = {"optimizer": optimizer_for(model, task.network), "loss": LOSSES[task.network.loss]}
    return Job(
        lambda _: md.fit(model, dataset(), epochs=1, batch_size=task.batch_size, **options),
        lambda _: [],
        lambda: assign(model, task.weights),
    )


def fit_arrays(task: Task, settings: Settings) -> Job:
    return fitting(task, settings, lambda: task.batches[0])


def image_folder(task: Task) -> Any:
    return data.image_folder(task.folder, task.network.input_shape[:2])


def fit_folder(task: Task, settings: Settings) -> Job:
    return fitting(task, settings, lambda: image_folder(task))


def loop_by_hand(task: Task, settings: Settings) -> Job:
    model = build(task, settings, ByHand(task.network))
    step = trainer(model, task.network)

    def epoch(_: int) -> None:
        for x, y in data.batches(task.batches[0], task.batch_size, shuffle=True):
            step(x, y)

    return Job(epoch, lambda _: [], lambda: assign(model, task.weights))


def load_folder(task: Task, settings: Settings) -> Job:
    def count(_: int) -> int:
        return sum(x.shape[0] for x, _ in data.batches(image_folder(task), task.batch_size))

    return Job(count, lambda images: [images])
