"""One self-contained web page that follows a picture through a model."""

import base64
import io
import json
import math
import os
import zlib
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
from PIL import Image

from minidl.checks import check_int
from minidl.explain import maps, stages
from minidl.explain.centres import placement, to_picture_grid
from minidl.explain.inputs import as_rgb, one_picture
from minidl.explain.trace import Trace
from minidl.files import FilePath, write_atomically
from minidl.nn import Module
from minidl.runtime.devices import use_backend
from minidl_kernels import Array

MOST_CLASSES = 50
HEAT_PIXELS = 128  # along a side of a heat map, at most
SCRIPTS = "draw.js", "working.js", "page.js"


def write_page(
    model: Module, x: Any, path: FilePath, *, title: str | None = None, channels: int = 8
) -> Path:
    """Write the page for one picture, with the most active `channels` of each layer."""
    target = Path(path).expanduser()
    if target.suffix.lower() not in (".html", ".htm"):  # so a slip cannot overwrite a model
        raise ValueError(f"the page's name must end in .html, which {os.fspath(path)!r} does not")
    if title is None:
        title = Path(x).name if isinstance(x, str | os.PathLike) else "Inside a network"
    # One picture is too little work to be worth loading, or compiling, the fast kernels.
    with use_backend("reference"):
        content = {"title": title} | _content(model, x, check_int(channels, "channels"))
    web = files("minidl.explain") / "web"
    html = Template((web / "page.html").read_text("utf-8")).substitute(
        style=(web / "page.css").read_text("utf-8"),
        script="\n".join((web / name).read_text("utf-8") for name in SCRIPTS),
        data=json.dumps(content, default=_pack).replace("<", "\\u003c"),  # no name can end the tag
    )
    write_atomically(target, html.encode())
    return target


def _content(model: Module, source: Any, channels: int) -> dict[str, Any]:
    x = one_picture(model, source)
    trace = Trace(model, x)
    names, chances = trace.classes(), trace.probabilities()[0]
    last, size, classes = maps.last_map(trace), (x.shape[1], x.shape[2]), []
    place, shrink = placement(trace, last or trace.input), math.ceil(max(size) / HEAT_PIXELS)
    for number in np.argsort(-chances, kind="stable")[:MOST_CLASSES].tolist():
        if last:
            cells = maps.class_activation(trace, last, number, by_position=True)
            heat = to_picture_grid(cells, place, size, shrink)
        else:
            heat = maps.pixel_gradients(trace, number)
        name = names[number] if isinstance(names[number], str) else trace.label(number)
        answer = {"value" if trace.is_regression else "probability": float(chances[number])}
        classes.append({"name": name, "heat": stages.quantize(heat)} | answer)
    weights = sum(weight.size for weight in model.parameters())
    return {
        "subtitle": f"One picture through a network of {weights:,} weights",
        "picture": _png(as_rgb(model, x)),
        "size": x.shape[1:3],
        "classes": classes,
        "classCount": len(names),
        "heatMethod": f"Grad-CAM at layer {last.name}" if last else "Saliency",
        "stages": stages.describe(trace, channels),
    }


def _png(pixels: Array) -> str:
    file = io.BytesIO()
    Image.fromarray(np.round(pixels * 255).astype(np.uint8)).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _pack(array: Array) -> dict[str, Any]:
    """An array as the script's `unpack` reads it, with every bit of its float32 values."""
    array = array.astype("<f4" if array.dtype.kind == "f" else array.dtype.newbyteorder("<"))
    packed = base64.b64encode(zlib.compress(array.tobytes(), 1)).decode()
    return {"shape": array.shape, "type": array.dtype.name, "packed": packed}
