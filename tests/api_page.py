"""Write docs/api.md from the source: `python -m tests.api_page`."""

import argparse
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import minidl as md
from minidl import cli

ROOT = Path(__file__).parents[1]
INTRODUCTION = """# API reference

<!-- Written from the source by `python -m tests.api_page`. -->

Every public name and command, after `import minidl as md`. Each name links to its source.
Images are (batch, height, width, channels), and a size is one number or (height, width).
"""
# Each module, with the page that explains it.
MODULES = {
    "md": "engine.md",
    "md.nn": "engine.md#layers",
    "md.optim": "engine.md#optimizers",
    "md.data": "data.md",
    "md.data.transforms": "data.md#transforms",
    "md.training": "training.md",
    "md.models": "models.md",
    "md.saving": "models.md#file-format",
    "md.plots": "models.md#figures",
    "md.explain": "explain.md",
}
# What the engine's parts call on each other.
INTERNAL = {
    "array",
    "backend",
    "writable_array",
    "replace",
    "output_shape",
    "weight_shape",
    "apply",
    "run_step",
    "programs",
}
INTERNAL |= {"finish", "append", "members", "arguments", "create", "initial", "assemble", "wrap"}
INTERNAL |= {"is_shared", "static_buffer", "store", "conform", "describe", "child_names", "rule"}
INTERNAL |= {"tensor_shapes", "window_on", "init", "next_settings", "Step", "Data"}
INTERNAL |= {"RandomTransform"}


def public(module):
    """A module's `__all__` or, if it has none, the classes that it defines."""
    own = (n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__)
    names = getattr(module, "__all__", None) or [name for name in own if name[0].isupper()]
    found = {name: getattr(module, name) for name in sorted(names) if name not in INTERNAL}
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


def signature(value):
    """As it is called: with defaults, and with no annotations and no `self`."""
    parameters = [p for p in inspect.signature(value).parameters.values() if p.name != "self"]
    text = str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
    return re.sub(r"<function (\w+) at \w+>", r"\1", text).replace("'", '"')


def description(value):
    """The docstring's prose, safe as Markdown. A layer that has none takes its function's."""
    text = value.__doc__ or ""
    if not text and inspect.isclass(value) and "forward" in vars(value):
        text = value.forward.__doc__ or ""
    if dataclasses.is_dataclass(value) and text.startswith(f"{value.__name__}("):
        return ""  # made up by `dataclass`
    paragraphs = [p for p in inspect.cleandoc(text).split("\n\n") if not p.startswith(" ")]
    parts = "<br>".join(" ".join(paragraph.split()) for paragraph in paragraphs).split("`")
    parts[::2] = [re.sub(r"\*|<(?!br>)", r"\\\g<0>", prose) for prose in parts[::2]]
    return "`".join(parts)


def members(cls, listed):
    """Methods and properties, except those that an entry for a base class shows."""
    bases = [base for base in cls.__mro__[1:] if base in listed]
    for name, value in inspect.getmembers(cls):
        if name[0] == "_" or name in INTERNAL or any(hasattr(base, name) for base in bases):
            continue
        if isinstance(value, property):
            yield f"`{name}`", description(value)
        elif inspect.isfunction(value) or inspect.ismethod(value):
            yield f"`{name}{signature(value)}`", description(value)


def entry(name, value, listed):
    source = Path(*value.__module__.split("."))
    text, call = description(value), ""
    if dataclasses.is_dataclass(value) and name.startswith(("md.training", "md.explain")):
        fields = ", ".join(f"`{field.name}`" for field in dataclasses.fields(value))
        text = f"{text} Fields: {fields}.".strip()
    elif not (inspect.isclass(value) and issubclass(value, dict | Exception)):
        call = signature(value)
    yield f"- [`{name}{call}`](../{source.as_posix()}.py)" + (f"<br>\n  {text}" if text else "")
    if inspect.isclass(value) and not issubclass(value, Exception):
        found = list(members(value, listed))
        yield from (f"  - {member}: {about}" for member, about in found if about)
        if bare := [member for member, about in found if not about]:
            yield f"  - {', '.join(bare)}"


def command(name):
    parser = argparse.ArgumentParser(add_help=False)
    importlib.import_module(f"minidl.cli.{name}").add_arguments(parser)
    purpose = cli.COMMANDS[name]
    yield f"\n### minidl {name}\n\n{purpose[0].upper()}{purpose[1:]}."
    if parser._actions:
        yield "\n| Argument | Meaning |\n|---|---|"
    for action in parser._actions:
        value = action.metavar or "|".join(action.choices or [action.dest.upper()])
        value = "" if action.nargs == 0 else value + "..." * (action.nargs == "+")
        form = f"{', '.join(action.option_strings)} {value}".strip().replace("|", "\\|")
        optional = not action.required if action.option_strings else action.nargs == "?"
        yield f"| `{form}`{'' if optional else ' (required)'} | {action.help or ''} |"


def page():
    links = [f"[`{name}`](#{name.replace('.', '')})" for name in MODULES]
    lines, listed = [INTRODUCTION, " · ".join([*links, "[Commands](#commands)"])], {}
    modules = {name: importlib.import_module("minidl" + name[2:]) for name in MODULES}
    exported = {f"md.{name}" for name in md.__all__ if inspect.ismodule(getattr(md, name))}
    assert exported <= set(MODULES), "a public module is missing from MODULES"
    everything = [value for module in modules.values() for value in public(module).values()]
    for prefix, module in modules.items():
        manual = MODULES[prefix]
        lines += [f"\n## {prefix}\n\nExplained in [{manual.split('#')[0]}]({manual}).\n"]
        for short, value in public(module).items():
            name = f"{prefix}.{short}"
            if value in listed:
                lines += [f"- `{name}` is `{listed[value]}`."]
            else:
                lines += entry(name, value, everything)
                listed[value] = name
    lines += ["\n## Commands", *(line for name in cli.COMMANDS for line in command(name))]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    (ROOT / "docs/api.md").write_text(page(), "utf-8")
