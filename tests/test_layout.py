"""Imports point one way, the examples use public names only, and `import minidl` stays light."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[1]

# Lowest first. A part may import from itself and from earlier rows, not from its own row.
KERNELS = [
    "window threads noise sparse graph formulas",
    "buffers",
    "interface",
    "tracing",
    "reference special",
    "cpu cuda",
    "lab",
]
ENGINE = [
    "errors files terminal",
    "checks",
    "runtime",
    "core",
    "ops dlpack",
    "nn optim data plots",
    "accel graphs models gradcheck arity",
    "tasks scales",
    "saving",
    "onnx",
    "training",
    "explain",
    "__init__",
    "demo",
    "cli",
    "__main__",
]
ROWS = [[f"minidl_kernels.{part}" for part in row.split()] for row in KERNELS] + [
    [f"minidl.{part}" for part in row.split()] for row in ENGINE
]
LEVELS = {part: level for level, row in enumerate(ROWS) for part in row}
# This one names the interface, and loads a back end when asked for it.
FRONT_DOOR = "minidl_kernels.__init__"

# The only parts that may import these.
RESERVED = {
    "numba": {"minidl_kernels.cpu", "minidl_kernels.lab"},
    "llvmlite": {"minidl_kernels.cpu", "minidl_kernels.lab"},
    "cupy": {"minidl_kernels.cuda"},
    "torch": {"minidl_kernels.lab"},
    "onnx": {"minidl.onnx", "minidl_kernels.lab"},
    "onnxruntime": {"minidl_kernels.lab"},
    "benchmarks": set(),
    "examples": set(),
    "tests": set(),
}
BACK_ENDS = {"minidl_kernels.cpu", "minidl_kernels.cuda"}
HEAVY = {"numba", "llvmlite", "cupy", "matplotlib", "safetensors", "tqdm", "pooch", "torch", "onnx"}


def imports(tree):
    """Each dotted name that is imported anywhere in a file, and the name it is bound to."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from ((alias.name, alias.asname or alias.name) for alias in names)
            case ast.ImportFrom(module, names, level):
                start = "." * level + (module or "")
                yield from ((f"{start}.{a.name}", a.asname or a.name) for a in names)
            case ast.Call(ast.Attribute(attr="import_module"), [ast.Constant(name)]):
                yield name, None


def part_of(name):
    """`minidl.ops.dense.dense` is in `minidl.ops`, and `minidl.Tensor` in `minidl.__init__`."""
    part = ".".join(name.split(".")[:2])
    return part if part in LEVELS else name.split(".")[0] + ".__init__"


def allowed(part, name):
    package, target = name.split(".")[0], part_of(name)
    if not package:  # a relative import would hide its direction
        return False
    if package in RESERVED:
        return part in RESERVED[package]
    if part == FRONT_DOOR:
        return package != "minidl"
    if part.startswith("minidl.") and target in BACK_ENDS:
        return False
    return target == part or LEVELS.get(target, -1) < LEVELS[part]


def wrong_imports(part, source):
    return [name for name, _ in imports(ast.parse(source)) if not allowed(part, name)]


def is_public(name):
    first, *rest = name.split(".")
    if first != "minidl":
        return first != "minidl_kernels"
    owner = importlib.import_module(first)
    for step in rest:
        if not isinstance(owner, ModuleType):
            break
        if step.startswith("_") or step not in getattr(owner, "__all__", vars(owner)):
            return False
        owner = getattr(owner, step)
    return True


def private_names(source):
    tree = ast.parse(source)
    bound = {alias: name for name, alias in imports(tree)}
    used, private = set(bound.values()), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if node.attr.startswith("_") and not node.attr.endswith("__"):
                private.add(ast.unparse(node))
            elif first in bound and rest.replace(".", "").isidentifier():
                used.add(f"{bound[first]}.{rest}")
    return sorted(private | {name for name in used if not is_public(name)})


def heavy_modules_after(code):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    return HEAVY & set(subprocess.check_output(command, text=True, cwd=ROOT).split())


@pytest.mark.parametrize("package", ["minidl", "kernels/minidl_kernels"])
def test_imports_point_down(package):
    folder, seen, wrong = ROOT / package, set(), []
    for path in folder.rglob("*.py"):
        part = f"{folder.name}.{path.relative_to(folder).parts[0].removesuffix('.py')}"
        assert part in LEVELS or part == FRONT_DOOR, f"give {part} a row in this file"
        wrong += [f"{path}: {name}" for name in wrong_imports(part, path.read_text("utf-8"))]
        seen.add(part)
    assert not wrong
    assert seen >= {part for part in LEVELS if part.startswith(f"{folder.name}.")}


@pytest.mark.parametrize(
    ("part", "source"),
    [
        ("minidl.runtime", "from minidl.core.tensor import Tensor"),
        ("minidl.optim", "from minidl.accel import fusion"),
        ("minidl.ops", "def late():\n    from minidl import nn"),
        ("minidl.ops", "from ..nn import Module"),
        ("minidl.nn", "import minidl as md"),
        ("minidl.nn", "from minidl import fit"),
        ("minidl.optim", "import minidl.data.folder"),
        ("minidl.cli", "from numba import njit"),
        ("minidl.cli", "importlib.import_module('cupy')"),
        ("minidl.cli", "from benchmarks import race"),
        ("minidl.ops", "from minidl_kernels.cpu.products import dense"),
        ("minidl_kernels.lab", "from minidl.errors import ShapeError"),
        ("minidl_kernels.__init__", "import minidl"),
        ("minidl_kernels.reference", "from minidl_kernels import cpu"),
        ("minidl_kernels.cuda", "from minidl_kernels.cpu.jit import kernel"),
    ],
)
def test_a_planted_import_is_caught(part, source):
    assert len(wrong_imports(part, source)) == 1


def test_examples_use_only_public_names():
    found = {p.name: private_names(p.read_text("utf-8")) for p in ROOT.glob("examples/**/*.py")}
    assert found
    assert not any(found.values()), found


@pytest.mark.parametrize(
    "source",
    [
        "from minidl.accel import fusion",
        "import minidl_kernels",
        "import minidl as md; md.core",
        "from minidl import nn; nn.layers",
        "x._value",
    ],
)
def test_a_planted_private_name_is_caught(source):
    assert len(private_names(source)) == 1


def test_importing_minidl_loads_nothing_heavy():
    assert not heavy_modules_after("import minidl")
    assert heavy_modules_after("import minidl, tqdm") == {"tqdm"}
