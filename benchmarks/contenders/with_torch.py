"""Every task in PyTorch."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, random_split

from benchmarks import newer_ops
from benchmarks.contenders.torch_networks import sequential
from benchmarks.networks import (
    RPROP_STEPS,
    Array,
)
from benchmarks.tasks import WARM_UP, Job, Settings, Task

version = torch.__version__

LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cross_entropy": F.cross_entropy,
    "binary_cross_entropy": lambda z, y: F.binary_cross_entropy_with_logits(z[:, 0], y.to(z)),
    "squared_error": lambda z, y: F.mse_loss(z, y, reduction="sum") / 2,
}
FUNCTIONS = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("exp", "log", "sqrt", "relu", "tanh", "sigmoid")},
    softmax=lambda x: torch.softmax(x, -1),
    sum=torch.sum,
    mean=torch.mean,
    max=lambda x, axis: torch.max(x, axis).values,
    **{name: getattr(torch, name) for name in ("where", "maximum", "minimum", "clip")},
    min=lambda x, axis: torch.min(x, axis).values,
    var=lambda x, axis: torch.var(x, axis, correction=0),
    std=lambda x, axis: torch.std(x, axis, correction=0),
    softmax_along=torch.softmax,
    log_softmax_along=torch.log_softmax,
    split=torch.chunk,
    mae=F.l1_loss,
    cross_entropy=F.cross_entropy,
)


def configure(settings: Settings) -> None:
    torch.set_flush_denormal(True)  # first, so that the worker threads inherit it
    torch.set_num_threads(settings.threads)
    tf32 = int(os.environ.get("CUPY_TF32", 0)) > 0  # the same precision as minidl
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
    torch.backends.cudnn.benchmark = settings.tuned


def device_seconds(work: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def as_ours(weight: Tensor) -> Tensor:
    """A view of a weight in minidl's layout."""
    return weight.detach().permute({1: (0,), 2: (1, 0), 4: (2, 3, 1, 0)}[weight.ndim])


def nhwc(x: Tensor) -> Array:
    return (x.permute(0, 2, 3, 1) if x.ndim == 4 else x).numpy(force=True)


def tensor(array: Any, settings: Settings) -> Tensor:
    x = torch.as_tensor(array, device=settings.device)
    if x.ndim < 4:
        return x
    layout = torch.channels_last if settings.tuned else torch.contiguous_format
    return x.permute(0, 3, 1, 2).contiguous(memory_format=layout)


def build(task: Task, settings: Settings) -> nn.Sequential:
    model = sequential(task.network.layers, task.network.input_shape, settings.tuned)
    model.to(settings.device)
    if settings.tuned:
        model.to(memory_format=torch.channels_last)
    assign(model, task.weights)
    return model


def assign(model: nn.Module, weights: list[Array]) -> None:
    for parameter, values in zip(model.parameters(), weights):
        as_ours(parameter).copy_(torch.from_numpy(values))


def optimizer_for(model: nn.Module, task: Task, settings: Settings) -> torch.optim.Optimizer:
    given, fused = (list(model.parameters()), task.network.lr), settings.tuned or None
    graph = {"capturable": settings.captured}
    return {
        "sgd": lambda: torch.optim.SGD(*given, fused=fused),
        "momentum": lambda: torch.optim.SGD(*given, momentum=0.9, fused=fused),
        "adam": lambda: torch.optim.Adam(*given, fused=fused, **graph),
        "rmsprop": lambda: torch.optim.RMSprop(*given, alpha=0.9, eps=1e-7, **graph),
        "rprop": lambda: torch.optim.Rprop(*given, step_sizes=RPROP_STEPS, **graph),
    }[task.network.optimizer]()


def trainer(model: nn.Module, task: Task, optimizer: Any) -> Callable[..., Tensor]:
    """A function that takes one training step on (x, y), and returns the loss."""
    loss_of = LOSSES[task.network.loss]

    def step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = loss_of(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def captured(function: Callable[..., Tensor], *example: Tensor) -> Callable[..., Tensor]:
    """`function` as a CUDA graph, into whose inputs each call copies its own."""
    inputs, graph, side = [x.clone() for x in example], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(WARM_UP):
            function(*inputs)
    with torch.cuda.graph(graph):
        output = function(*inputs)

    def replay(*given: Tensor) -> Tensor:
        for ours, x in zip(inputs, given):
            ours.copy_(x)
        graph.replay()
        return output

    return replay


def train(task: Task, settings: Settings) -> Job:
    model, weights = build(task, settings), task.weights
    optimizer = optimizer_for(model, task, settings)
    step = trainer(model, task, optimizer)
    batches = [(tensor(x, settings), tensor(y, settings)) for x, y in task.batches]
    if settings.captured:
        step = captured(step, *batches[0])
        assign(model, weights)
        for name, slot in (pair for state in optimizer.state.values() for pair in state.items()):
            slot.fill_(task.network.lr if name == "step_size" else 0)
    return Job(
        lambda i: step(*batches[i % len(batches)]),
        lambda loss: [loss.item(), *(as_ours(p).numpy(force=True) for p in model.parameters())],
        lambda: assign(model, weights),
    )


def fold_batch_norm(model: nn.Module) -> None:
    for chain in [m for m in model.modules() if isinstance(m, nn.Sequential)]:
        for i in reversed(range(1, len(chain))):
            if isinstance(chain[i], nn.BatchNorm2d) and isinstance(chain[i - 1], nn.Conv2d):
                chain[i - 1] = nn.utils.fuse_conv_bn_eval(chain[i - 1], chain[i])
                del chain[i]


def infer(task: Task, settings: Settings) -> Job:
    model: Any = build(task, settings).eval()
    batches = [tensor(x, settings) for x, _ in task.batches]
    if settings.tuned:
        fold_batch_norm(model)
        # Not in training, where these would copy their input for the gradient, and lose by it.
        for module in model.modules():
            if hasattr(module, "inplace"):
                module.inplace = True
    if settings.frozen:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            model = torch.jit.optimize_for_inference(torch.jit.script(model))
            for _ in range(2):  # TorchScript profiles its first calls, then optimises
                model(batches[0])
    if settings.captured:
        with torch.no_grad():
            model = captured(model, batches[0])

    def step(i: int) -> Tensor:
        with torch.inference_mode() if settings.tuned else torch.no_grad():
            return model(batches[i % len(batches)])

    return Job(step, lambda scores: [nhwc(scores)])


def layer(task: Task, settings: Settings) -> Job:
    model = build(task, settings)
    x, grad = (tensor(array, settings) for array in task.batches[0])
    leaves = [x.requires_grad_(), *model.parameters()]

    def step(_: int) -> list[Tensor]:
        y = model(x)
        return [y, *torch.autograd.grad(y, leaves, grad)]

    return Job(step, lambda out: [*map(nhwc, out[:2]), *(as_ours(g).numpy() for g in out[2:])])


def expression(task: Task, settings: Settings) -> Job:
    function = newer_ops.expression(task.expression)
    a, b, grad = (tensor(array, settings) for array in task.batches[0])
    a.requires_grad_(), b.requires_grad_(b.is_floating_point())

    def step(_: int) -> list[Tensor]:
        y = function(FUNCTIONS, a, b)
        a.grad = b.grad = None
        y.backward(grad)
        return [y, a.grad, b.grad]

    return Job(step, lambda out: [nhwc(x) for x in out if x is not None])


def epoch(step: Callable[..., Tensor], batches: Iterable[Any], settings: Settings) -> None:
    for x, y in batches:
        step(tensor(x, settings), y)


def fit_arrays(task: Task, settings: Settings) -> Job:
    model = build(task, settings)
    step = trainer(model, task, optimizer_for(model, task, settings))
    x, y = map(torch.from_numpy, task.batches[0])

    def shuffled() -> Iterator[tuple[Tensor, Tensor]]:
        return ((x[rows], y[rows]) for rows in torch.randperm(len(x)).split(task.batch_size))

    return Job(
        lambda _: epoch(step, shuffled(), settings),
        lambda _: [],
        lambda: assign(model, task.weights),
    )


class ImageFolder(Dataset[tuple[Tensor, int]]):
    """What torchvision's ImageFolder does with Resize and ToTensor."""

    def __init__(self, folder: str, size: tuple[int, ...], tuned: bool) -> None:
        self.paths, self.size, self.tuned = sorted(Path(folder).glob("*/*")), size, tuned
        self.classes = sorted({path.parent for path in self.paths})

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        with Image.open(self.paths[index]) as image:
            if self.tuned:
                image.draft("RGB", self.size)  # lets JPEG decode at a smaller scale
            pixels = np.array(image.convert("RGB").resize(self.size, Image.Resampling.BILINEAR))
        return torch.from_numpy(pixels) / 255, self.classes.index(self.paths[index].parent)


def fit_folder(task: Task, settings: Settings) -> Job:
    model = build(task, settings)
    step = trainer(model, task, optimizer_for(model, task, settings))
    options = {"batch_size": task.batch_size, "num_workers": settings.threads * settings.tuned}

    def run(_: int) -> None:
        images = ImageFolder(task.folder, task.network.input_shape[:2], settings.tuned)
        training, held_out = random_split(images, [1 - task.held_out, task.held_out])
        for _ in range(task.epochs):
            model.train()
            epoch(step, DataLoader(training, shuffle=True, **options), settings)
            if task.held_out:
                model.eval()
                with torch.inference_mode():
                    epoch(lambda x, y: model(x), DataLoader(held_out, **options), settings)

    warnings.filterwarnings("ignore", "Length of split")
    return Job(run, lambda _: [], lambda: assign(model, task.weights))
