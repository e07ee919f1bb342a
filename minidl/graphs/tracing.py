"""Make a Graph of a model, from several recorded passes that must all agree."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from minidl.core.tensor import Tensor
from minidl.errors import TraceError
from minidl.graphs.compiling import VARIES, Draft, merge, same_values
from minidl.graphs.recording import Call
from minidl.graphs.undoing import random_states, undone
from minidl.graphs.watchful import PRETENDED_BATCH, REAL_BATCH, WatchfulRecorder
from minidl.nn import Graph, Module
from minidl.nn.graph import is_described
from minidl.nn.programs import Program, tensors_in

BATCHES = 2, 3  # not 1, which broadcasts against anything
UNTRACED = "its forward could not be traced"  # the reason quotes code, which a file must not hold
# What a module knows beside its parts.
FACTS = (
    "_training",
    "mode_is_own",
    "_device",
    "frozen",
    "input_shape",
    "input_range",
    "task",
    "classes",
    "ignore_index",
    "preprocessing",
)


def trace(model: Module, *examples: Any) -> Graph:
    """The model as an `nn.Graph`, which shares its weights. Give a batch for each of its inputs.

    It raises TraceError for a `forward` that one list of steps cannot stand for.
    """
    tracer = Tracer(model, examples)
    if model.training and tracer.training_problem:
        raise TraceError(f"in training mode, {tracer.training_problem}")
    return tracer.graph()


class Tracer:
    """Each module that a file could not describe becomes a Graph. The others are kept as they are.

    With `flat`, the result is one Graph for evaluation, whose steps are all functions. With
    `fixed_size`, no other size of picture is tried.
    """

    batches = BATCHES

    def __init__(
        self,
        model: Module,
        examples: Sequence[Any],
        *,
        flat: bool = False,
        fixed_size: bool = False,
    ) -> None:
        if not isinstance(model, Module) or not examples:
            raise TypeError("expected a model, and then a batch of examples for each of its inputs")
        self.model, self.flat, self.examples = model, flat, [*map(np.asarray, examples)]
        if any(not x.shape or not len(x) for x in self.examples):
            raise ValueError("each example must be a batch of at least one")
        for module in model.modules():
            if any(module in m.modules() for _, m in module.members() if isinstance(m, Module)):
                raise TraceError(f"{type(module).__name__} is held by one of its own parts")
        self.preprocessing = [getattr(x, "preprocessing", None) for x in examples]
        if not all(module.built for module in model.modules()):
            model.build(*(x.shape[1:] for x in self.examples))
        self.scopes = {
            id(m): m for m in model.modules() if m is model or not (flat or is_described(m))
        }
        self.members = {key: _members(module, flat) for key, module in self.scopes.items()}
        described = [m for m in model.modules()[1:] if all(map(is_described, m.modules()))]
        self.whole = set() if flat else set(map(id, described))
        self.measuring: set[int] = set()
        self.training_problem = "it was traced for evaluation alone" if flat else None
        self.held: list[str] = []
        with undone(model):
            self.drafts = {"eval": self.drafts_in(False)}
            if not flat:
                try:
                    self.drafts["train"] = self.drafts_in(True)
                except TraceError as error:
                    self.training_problem = str(error)
            self.larger = [] if flat or fixed_size else self.larger_drafts()
        self.converted: dict[int, Module] = {}

    def inputs(self, batch: int | None = None, zoom: int = 1) -> list[Tensor]:
        inputs = []
        for x, preprocessing in zip(self.examples, self.preprocessing):
            x = x[np.arange(len(x) if batch is None else batch) % len(x)]
            x = x.repeat(zoom, 1).repeat(zoom, 2) if x.ndim == 4 else x
            inputs.append(self.model._as_input(x, None))
            inputs[-1].preprocessing = preprocessing
        return inputs

    def record(self, recorder: WatchfulRecorder, training: bool, *size: int) -> None:
        with self.model.in_mode(training):
            if training:
                self.held = [name for name, m in self.model.named_modules() if not m.training]
            try:
                recorder.run(self.model, *self.inputs(*size))
            finally:
                self.measuring |= recorder.measuring
                if recorder.problem:
                    raise TraceError(recorder.problem)

    def drafts_of(self, calls: list[Call]) -> list[Draft]:
        calls = [call for call in calls if id(call.what) in self.scopes]
        return [Draft(call, self.members[id(call.what)]) for call in calls]

    def drafts_in(self, training: bool) -> list[Draft]:
        drafts: list[Draft] = []
        asked, before = False, random_states(self.model)
        for batch in *self.batches, REAL_BATCH:
            if batch == REAL_BATCH and not asked:
                break
            recorder = WatchfulRecorder(self.model, self.whole)
            recorder.pretends = batch == REAL_BATCH
            try:
                self.record(recorder, training, batch)
            except TraceError:
                raise
            except Exception as error:
                size = PRETENDED_BATCH if recorder.pretends else batch
                raise TraceError(f"it fails on a batch of {size}: {error}") from error
            drafts += self.drafts_of(recorder.finished)
            asked = recorder.asked_for_batch
            for module in self.scopes.values():
                if own := _own(drafts, module):
                    merge(own)
        if repr(random_states(self.model)) != repr(before):
            raise TraceError("it draws random numbers, which only md.dropout may")
        return drafts

    def larger_drafts(self) -> list[list[Draft]]:
        """Of the modules that get through a picture twice as large, before any fails."""
        if not any(x.ndim == 4 for x in self.examples):
            return []
        drafts = []
        for mode in self.drafts:
            recorder = WatchfulRecorder(self.model, self.whole)
            with suppress(Exception):
                self.record(recorder, mode == "train", 1, 2)
            with suppress(TraceError):
                drafts.append(self.drafts_of(recorder.finished))
        return drafts

    def graph(self) -> Graph:
        graph = self.as_graph(self.model)
        shapes = tuple(x.shape[1:] for x in self.examples)
        graph.input_shape = shapes if len(shapes) > 1 else shapes[0]
        self.check(graph)
        return graph

    def check(self, twin: Module) -> None:
        """On the examples as they were given, whose batch size may be a third one."""
        with undone(self.model), self.model.evaluating(), twin.evaluating():
            ours, theirs = (tensors_in(module(*self.inputs())) for module in (twin, self.model))
        for pair in zip(ours, theirs, strict=True):
            a, b = (x.numpy().astype(float).ravel() for x in pair)
            scale = np.abs(b[np.isfinite(b)]).max(initial=0)
            if a.size != b.size or not np.allclose(a, b, rtol=0, atol=1e-4 * scale, equal_nan=True):
                raise TraceError(f"its steps give another result on the examples: it {VARIES}")

    def convert(self, module: Any) -> Any:
        """The module itself, if a file can describe all of it. Otherwise a twin that it can."""
        if not isinstance(module, Module) or all(map(is_described, module.modules())):
            return module
        if id(module) not in self.converted:
            self.converted[id(module)] = (
                self.with_graphs(module) if is_described(module) else self.as_graph(module)
            )
        return self.converted[id(module)]

    def with_graphs(self, container: Module) -> Module:
        twin = copy.copy(container)
        for name, value in vars(container).items():
            if isinstance(value, list | dict) and name != "classes":
                items = value.items() if isinstance(value, dict) else enumerate(value)
                vars(twin)[name] = value = copy.copy(value)
                for key, item in items:
                    value[key] = self.convert(item)
            else:
                vars(twin)[name] = self.convert(value)
        return twin

    def as_graph(self, module: Module) -> Graph:
        saved = {id(tensor) for tensor in self.model.state().values()}
        members = [(k, m) for k, m in module.members() if isinstance(m, Module) or id(m) in saved]
        parts = {name: m if self.flat else self.convert(m) for name, m in members}
        programs: dict[str, Program | str] = {"train": UNTRACED}
        for mode, drafts in self.drafts.items():
            own = _own(drafts, module)
            programs[mode] = (
                _with_constants(own, parts) if own else f"the model does not call it in {mode} mode"
            )
        if repr(_as_json(programs["train"])) == repr(_as_json(programs["eval"])):
            programs["train"] = programs["eval"]
        kind = getattr(module, "_kind", type(module).__name__)
        graph = Graph(
            kind, parts, programs, self.fixed_shapes(module), self.held * (module is self.model)
        )
        vars(graph).update({name: getattr(module, name) for name in FACTS})
        return graph

    def fixed_shapes(self, module: Module) -> list[Any] | None:
        """None if its steps hold at any size: it never asks for one, and they hold at a second."""
        pairs = [
            (_own(a, module), _own(b, module)) for a, b in zip(self.drafts.values(), self.larger)
        ]
        shapes = [
            *dict.fromkeys(
                _shapes(d) for drafts in self.drafts.values() for d in _own(drafts, module)
            )
        ]
        if id(module) in self.measuring or len(pairs) < len(self.drafts):
            return shapes
        for usual, larger in pairs:
            if usual and not (
                larger and all(_same_steps(usual, d) and _shapes(d) not in shapes for d in larger)
            ):
                return shapes
        return None


def _own(drafts: Sequence[Draft], module: Module) -> list[Draft]:
    return [draft for draft in drafts if draft.call.what is module]


def _shapes(draft: Draft) -> tuple[Any, ...]:
    return tuple(value.array.shape[1:] for value in draft.call.inputs)


def _same_steps(usual: list[Draft], other: Draft) -> bool:
    with suppress(TraceError):
        return repr(merge([*usual, other]).steps) == repr(merge(usual).steps)
    return False


def _as_json(program: Program | str) -> Any:
    return program if isinstance(program, str) else program.to_json()


def _with_constants(drafts: list[Draft], parts: dict[str, Any]) -> Program:
    """The program, once its constants are among the parts. Both modes may have the same ones."""
    program, names = merge(drafts), {}
    for name, tensor in drafts[0].constants.items():
        same = same_values(tensor, parts.get(name, tensor))
        names[name] = name if same else f"{name} in training"
        parts.setdefault(names[name], tensor)

    def renamed(x: Any) -> Any:
        return tuple(map(renamed, x)) if isinstance(x, tuple) else names.get(x, x)

    steps = [step._replace(inputs=renamed(step.inputs)) for step in program.steps]
    return Program(program.inputs, steps, renamed(program.outputs))


def _members(module: Module, flat: bool) -> dict[int, str]:
    layers = [] if flat else module.named_modules()[1:]
    return {id(item): name for name, item in [*layers, *module.state().items()]}
