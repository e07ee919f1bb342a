"""Graph: a module whose forward pass is data, so that a file can hold it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from minidl.core.graph import no_grad
from minidl.core.tensor import Tensor
from minidl.errors import ShapeError, TraceError
from minidl.nn.built_in import BuiltIn, is_built_in
from minidl.nn.graph_functions import FUNCTIONS
from minidl.nn.module import Module
from minidl.nn.programs import Operand, Program, Step, as_tuples, tensors_in
from minidl.runtime.purity import pure
from minidl_kernels import Shape

__all__ = ["Graph"]

Values = Mapping[int, Tensor] | Sequence[Tensor]  # by their numbers

CONSTANT = "constant#"  # starts the name of a tensor that only the traced steps know of


@pure
class Graph(Module):
    """What `md.trace` gives, and `md.load` for a class of your own or an ONNX file.

    Its layers and tensors have the names that they had: `graph.conv`, or `graph["blocks.0"]`.
    Either form can be assigned to.
    """

    def __init__(
        self,
        kind: str,
        parts: Mapping[str, Module | Tensor],
        programs: Mapping[str, Program | str],
        shapes: Sequence[Sequence[Shape]] | None = None,
        held: Sequence[str] = (),
    ) -> None:
        self._kind, self._parts = kind, dict(parts)  # the class that it stands for, and its members
        self._programs = dict(programs)  # for "eval" and "train"; or why that mode has none
        self._shapes = as_tuples(shapes)  # of its inputs' examples, if its steps suit no others
        self._held = tuple(held)  # the modules that the class's own `train` kept evaluating

    def forward(self, *inputs: Any, **options: Any) -> Any:
        program, values = self.program(), dict(enumerate(tensors_in([inputs, options])))
        self._check_inputs(program, [*values.values()])
        count = len(values)
        for step, spent in zip(program.steps, program.spent):
            results = self.run_step(step, values)
            values.update(enumerate(results, count))
            count += len(results)
            for number in spent:  # so that inference holds only what it still needs
                del values[number]
        outputs = tuple(self._value(x, values) for x in program.results)
        return outputs if isinstance(program.outputs, tuple) else outputs[0]

    def program(self) -> Program:
        """The steps of its current mode."""
        program = self._programs["train" if self.training else "eval"]
        if isinstance(program, str):
            raise TraceError(f"this {self._kind} has no steps for that mode: {program}")
        return program

    def run_step(self, step: Step, values: Values) -> list[Tensor]:
        operands = [self._value(x, values) for x in step.inputs]
        is_call = step.function == "call"
        function = self[step.options["module"]] if is_call else FUNCTIONS[step.function]
        function = no_grad()(function) if step.no_grad else function
        results = tensors_in(
            function(*operands) if is_call else function(*operands, **step.options)
        )
        if len(results) != step.outputs:
            raise ValueError(
                f"a step of {step.function} gave {len(results)} tensors, not {step.outputs}"
            )
        return results

    def _value(self, x: Operand, values: Values) -> Any:
        return values[x] if type(x) is int else self[x] if isinstance(x, str) else x

    def _check_inputs(self, program: Program, inputs: list[Tensor]) -> None:
        if len(inputs) != program.inputs:
            raise TypeError(
                f"this {self._kind} takes {program.inputs} tensor(s), not {len(inputs)}"
            )
        if self._shapes and (given := tuple(x.shape[1:] for x in inputs)) not in self._shapes:
            expected, got = (", ".join(map(str, shapes)) for shapes in (self._shapes[0], given))
            raise ShapeError(f"its steps are fixed for examples of shape {expected}, not {got}")

    def train(self, training: bool = True) -> Self:
        super().train(training)
        for name in self._held:
            self[name].training = False
        return self

    # Its parts

    def members(self) -> Iterator[tuple[str, Any]]:
        yield from self._parts.items()
        yield from ((name, m) for name, m in super().members() if not name.startswith("_parts."))

    def __getitem__(self, name: str | int) -> Any:
        """A layer or a tensor, at any depth."""
        if (found := self._parts.get(str(name))) is None:
            found = _find(self, str(name))
        return found

    def __setitem__(self, name: str | int, part: Module | Tensor) -> None:
        if not isinstance(
            part, Module if isinstance(self._parts.get(str(name)), Module) else Tensor
        ):
            raise TypeError(
                f"a layer can replace only a layer, and a tensor only a tensor: see {name!r}"
            )
        if str(name) not in self._parts:
            raise KeyError(f"this {self._kind} has no part {name!r} of its own")
        self._parts[str(name)] = part
        self.classes = self.task = None  # they may have been the old head's

    def __getattr__(self, name: str) -> Any:
        parts = vars(self).get("_parts", {})
        if name in parts:
            return parts[name]
        prefix = f"{name}."
        inner = {k.removeprefix(prefix): v for k, v in parts.items() if k.startswith(prefix)}
        if not inner:
            return object.__getattribute__(self, name)
        return list(inner.values()) if list(inner) == [*map(str, range(len(inner)))] else inner

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_parts", {}):
            self[name] = value
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"Graph of {self._kind}{super().__repr__().removeprefix('Graph')}"

    # In a file

    def to_json(self) -> dict[str, Any]:
        evaluating, training = (self._programs[mode] for mode in ("eval", "train"))
        programs = {"eval": evaluating} | ({} if training is evaluating else {"train": training})
        parts = self._parts.items()
        return {
            "programs": {k: p if isinstance(p, str) else p.to_json() for k, p in programs.items()},
            "shapes": self._shapes,
            "held": self._held,
            "parameters": [k for k, t in parts if isinstance(t, Tensor) and t.role == "parameter"],
        }

    @classmethod
    def from_json(cls, kind: str, parts: Mapping[str, Any], description: Mapping[str, Any]) -> Self:
        given = description["programs"]
        programs = {k: p if isinstance(p, str) else Program.from_json(p) for k, p in given.items()}
        programs = {"eval": programs["eval"], "train": programs.get("train", programs["eval"])}
        return cls(str(kind), parts, programs, description["shapes"], description["held"])

    def programs(self) -> list[Program]:
        return [program for program in self._programs.values() if isinstance(program, Program)]


def _find(module: Module, path: str) -> Any:
    for name, member in module.members():
        if name == path:
            return member
        if path.startswith(f"{name}.") and isinstance(member, Module):
            return _find(member, path.removeprefix(f"{name}."))
    raise KeyError(f"there is no layer or tensor {path!r}")


def is_described(module: Module) -> bool:
    """Whether a file can say what it does. Not so for a subclass, or a layer given more parts."""
    if type(module) is Graph:
        usual = [*module._parts]
    elif isinstance(module, BuiltIn) and is_built_in(module):
        usual = [*module.tensor_shapes(1), *module.child_names()]
    else:
        return False
    kept = [
        k
        for k, m in module.members()
        if isinstance(m, Module) or m.role in ("parameter", "constant")
    ]
    return set(kept) <= set(usual) and "forward" not in vars(module)
