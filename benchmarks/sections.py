"""Sections that time steps. Each lists its rows by name, with a function that measures the row."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import breadth, inputs, newer_networks, newer_ops
from benchmarks.contenders import CONTENDERS
from benchmarks.networks import (
    NETWORKS,
    WORKLOADS,
    Conv,
    ConvTranspose,
    Dense,
    GroupNorm,
    Layer,
    Network,
    Pool,
    ReflectPad,
    Shape,
    Upsample,
    fresh_weights,
    output_shape,
    walk,
)
from benchmarks.race import Arena, Row
from benchmarks.tasks import Task

Rows = Iterator[tuple[str, Callable[[str], Row]]]


def on_batches(kind: str, name: str, batch: int, network: Network | None = None) -> Task:
    network = network or NETWORKS[name]
    batches = inputs.batches(name, network.input_shape, batch)
    return Task(kind, network, fresh_weights(network), batches)


def on_arrays(kind: str, name: str, batch: int, steps: int, network: Network | None = None) -> Task:
    network = network or NETWORKS[name]
    pair = inputs.examples(name, network.input_shape, batch * steps)
    return Task(kind, network, fresh_weights(network), [pair], batch_size=batch)


def newer_task(kind: str, network: Network, batch: int) -> Task:
    batches = inputs.batches("flowers", network.input_shape, batch)
    return Task(kind, network, newer_networks.stable_weights(network), batches)


def racing(arena: Arena, make: Callable[..., Task], *arguments: object) -> Callable[[str], Row]:
    """A row's function. Its task is made only if the row is chosen."""

    def measure(name: str) -> Row:
        task = make(*arguments)
        row = arena.race(name, task)
        row.description = repr(task.network) if task.network.layers else ""
        return row

    return measure


def fastest_peers(arena: Arena, kind: str = "train") -> list[str]:
    """minidl and the tuned peers, for rows too long to run on every contender."""
    return [name for name in arena.entrants(kind) if name == "minidl" or CONTENDERS[name].tuned]


def training(arena: Arena, seed: int) -> Rows:
    for name, batch in WORKLOADS:
        yield f"{name}, batch {batch}", racing(arena, on_batches, "train", name, batch)


def inference(batch: int, arena: Arena, seed: int) -> Rows:
    for name in NETWORKS:
        yield f"{name}, batch {batch}", racing(arena, on_batches, "infer", name, batch)


def captured_only(arena: Arena) -> Arena:
    """Without `minidl-plain`, which the CPU runs on the tutorials alone. It shares the workers."""
    if arena.settings.device != "cpu":
        return arena
    return replace(arena, contenders=[name for name in arena.contenders if name != "minidl-plain"])


def training_newer(arena: Arena, seed: int) -> Rows:
    tuned = replace(arena, contenders=fastest_peers(arena))
    for name, network in newer_networks.NEWER.items():
        yield f"{name}, batch 16", racing(tuned, newer_task, "train", network, 16)


def inference_newer(arena: Arena, seed: int) -> Rows:
    # More time, so that a turn at batch 1 is still several steps.
    patient = replace(arena, contenders=fastest_peers(arena, "infer"), budget=2 * arena.budget)
    for batch in 1, 16:
        for name, network in newer_networks.IMAGENET.items():
            yield f"{name}, batch {batch}", racing(patient, newer_task, "infer", network, batch)


def threads(arena: Arena, seed: int) -> Rows:
    names = [name for name in fastest_peers(arena) if not name.startswith("keras")]
    for count in 1, 2:
        settings = replace(arena.settings, threads=count)
        with closing(replace(arena, contenders=names, settings=settings, workers={})) as limited:
            for name, batch in ("cards", 40), ("resnet18", 2), ("faces", 40):
                label = f"{name}, batch {batch}, {count} thread{'s' * (count > 1)}"
                yield label, racing(limited, on_batches, "train", name, batch)


def loading(arena: Arena, seed: int) -> Rows:
    def race(name: str, folder: Path, side: int) -> Row:
        task = Task("load_folder", Network((side, side, 3), ()), folder=str(folder), batch_size=32)
        return arena.race(name, task, [n for n in fastest_peers(arena) if "torch" not in n])

    def large(name: str) -> Row:
        with tempfile.TemporaryDirectory() as folder:
            files = inputs.write_large_photos(Path(folder))
            row = race(name, Path(folder), 224)
            megabytes = sum(file.stat().st_size for file in files) / len(files) / 1e6
        row.description = f"{len(files)} files of {megabytes:.1f} MB on average"
        return row

    yield "flowers (JPEG) at 224x224", lambda name: race(name, inputs.folder("flowers"), 224)
    yield "12-megapixel JPEGs at 224x224", large
    yield "horses (PNG) at 300x300", lambda name: race(name, inputs.folder("horses"), 300)


def dimensions(shape: Shape) -> str:
    return "x".join(map(str, shape))


def drawn_networks(arena: Arena, seed: int) -> Rows:
    for network, batch in breadth.networks(seed):
        name = f"batch {batch} of {dimensions(network.input_shape)}, {len(network.layers)} layers"
        yield name, racing(captured_only(arena), on_batches, "train", "flowers", batch, network)


def drawn_newer_networks(arena: Arena, seed: int) -> Rows:
    for network, batch in newer_networks.drawn(seed):
        convs = sum(isinstance(x, Conv) for x, _ in walk(network.layers, network.input_shape))
        name = f"batch {batch} of {dimensions(network.input_shape)}, {convs} convolutions"
        yield name, racing(captured_only(arena), newer_task, "train", network, batch)


def layer_name(layer: Layer) -> str:
    match layer:
        case Conv(filters, size):
            plain = vars(Conv(filters, size))
            options = [f"{key} {n}" for key, n in vars(layer).items() if n != plain[key]]
            return ", ".join([f"conv {filters} {size}x{size}", *options])
        case Pool(kind, size, stride, padding):
            return f"{kind} pool {size}, stride {stride}" + ", padded" * padding
        case Dense(units):
            return f"dense {units}"
        case ConvTranspose(filters, size, stride, padding):
            return f"transposed conv {filters} {size}x{size}, stride {stride}" + ", padded" * bool(
                padding
            )
        case Upsample(scale, mode):
            return f"{mode} upsampling by {scale}"
        case ReflectPad(width):
            return f"reflect padding of {width}"
        case GroupNorm(groups):
            return f"group norm of {groups}"
    return str(layer).replace("_", " ")


def drawn_layers(arena: Arena, seed: int) -> Rows:
    return layer_rows(arena, [*breadth.layers(seed), *newer_ops.drawn(seed)], seed)


def layer_rows(arena: Arena, layers: list[tuple[Network, int]], seed: int) -> Rows:
    def task(network: Network, batch: int) -> Task:
        shapes = network.input_shape, output_shape(network.layers, network.input_shape)
        rng = np.random.default_rng(seed)
        arrays = tuple(rng.standard_normal((batch, *shape), np.float32) for shape in shapes)
        return Task("layer", network, fresh_weights(network), [arrays])

    for network, batch in layers:
        name = f"{layer_name(network.layers[0])} on {dimensions((batch, *network.input_shape))}"
        yield name, racing(arena, task, network, batch)


def expression_task(expression: str, shape: Shape) -> Task:
    rng = np.random.default_rng(0)
    a, b = (rng.random(shape, np.float32) + 0.25 for _ in range(2))
    result = newer_ops.expression(expression)(breadth.SHAPES_ONLY, a, b)
    grad = rng.standard_normal(np.shape(result), np.float32)
    return Task("expression", batches=[(a, b, grad)], expression=expression)


def elementwise(arena: Arena, seed: int) -> Rows:
    for expression, shape in breadth.expressions(seed):
        name = f"`{expression}` on {dimensions(shape)}"
        yield name, racing(arena, expression_task, expression, shape)


def cross_entropy_task(rows: int, classes: int) -> Task:
    rng = np.random.default_rng(0)
    logits, labels = rng.standard_normal((rows, classes), np.float32), rng.choice(classes, rows)
    batch = logits, labels, np.ones((), np.float32)
    return Task("expression", batches=[batch], expression=newer_ops.CROSS_ENTROPY)


def ops(arena: Arena, seed: int) -> Rows:
    for batch, height, width, channels in newer_ops.SIZES:
        networks = [Network((height, width, channels), (layer,)) for layer in newer_ops.LAYERS]
        yield from layer_rows(arena, [(network, batch) for network in networks], 0)
        shape = batch, height * width, channels
        for expression in newer_ops.TENSOR_OPS:
            name = f"`{expression}` on {dimensions(shape)}"
            yield name, racing(arena, expression_task, expression, shape)
        shape = batch * height * width, channels
        name = f"`{newer_ops.CROSS_ENTROPY}` on {dimensions(shape)}"
        yield name, racing(arena, cross_entropy_task, *shape)


def tiny(arena: Arena, seed: int) -> Rows:
    def measure(shape: Shape, name: str) -> Row:
        row = arena.race(name, expression_task("chain", shape))
        row.unit = "µs per op"
        for contender, times in row.samples.items():
            row.record(contender, [1e3 * ms / breadth.CHAIN_OPS for ms in times])
        return row

    for shape in breadth.tiny_shapes(seed):
        yield f"{breadth.CHAIN_OPS} ops on {math.prod(shape)} values", partial(measure, shape)


def epochs(arena: Arena, seed: int) -> Rows:
    def on_folder(network: Network, batch: int) -> Task:
        folder = str(inputs.folder("flowers"))
        return Task("fit_folder", network, fresh_weights(network), folder=folder, batch_size=batch)

    tuned = replace(arena, contenders=fastest_peers(arena))  # shares the workers
    (first, batch), (second, other_batch) = breadth.epochs(seed)
    name = f"fit on arrays, 8 batches of {dimensions((batch, *first.input_shape))}"
    yield name, racing(tuned, on_arrays, "fit_arrays", "flowers", batch, 8, first)
    name = f"fit on the flowers folder, batches of {dimensions((other_batch, *second.input_shape))}"
    yield name, racing(tuned, on_folder, second, other_batch)
