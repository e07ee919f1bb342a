"""The README and the docs are true: snippets and commands run, and links lead somewhere.

A page's blocks run in order, in one namespace and in a folder of small stand-in files. A `text`
block directly after a `python` block is its output. A comment on the line above a block can say
`<!-- file: NAME -->` to put it in that folder, or `<!-- not run: REASON -->` to only parse it.
"""

import json
import os
import re
import shlex
import shutil
import sys
from functools import reduce
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import minidl as md
from minidl import cli
from minidl.models.pretrained import WEIGHTS
from minidl.models.registry import READY_MADE
from minidl_kernels import get_backend
from minidl_kernels.lab import measure
from tests import api_page
from tests.test_models import as_timm_saves

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "CONTRIBUTING.md", *sorted(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))]
EXEMPT = {f"not run: {why}" for why in ("needs a GPU", "needs the network", "takes minutes")}
PYTHON, SHELL = ("python", "py"), ("sh", "bash", "shell", "console")
FENCE = re.compile(
    r"(?:<!-- (?P<mark>[^\n]*) -->\s*)?^(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^ *```$"
    r"(?:(?=\s*^```text\n(?P<output>.*?)^```$))?",
    re.DOTALL | re.MULTILINE,
)


class Block(NamedTuple):
    language: str
    code: str
    line: int  # how many come before its code
    mark: str
    output: str | None


def read(page):
    return (ROOT / page).read_text("utf-8")


def blocks(text):
    for found in FENCE.finditer(text):
        code = re.sub(f"(?m)^{found['indent']}", "", found["code"])
        line = text.count("\n", 0, found.start("code"))
        yield Block(found["language"], code, line, found["mark"] or "", found["output"])


def commands(block):
    """The arguments of each `minidl` command, without comments, pipes and redirections."""
    lines = block.code.replace("\\\n", " ")
    for arguments in re.findall(r"(?m)(?:^|&& |^\$ |-m )(?:\w+=\S+ )*minidl ([^&\n]*)", lines):
        words = shlex.split(arguments, comments=True)
        yield list(takewhile(lambda word: word not in (">", "|"), words))


def shortened(arguments):
    """The same command with less work in it: the last of two equal options counts."""
    if arguments[0] == "bench":
        shape = "32x32x3" if set(arguments) & set(READY_MADE) else "12x12x16"
        size = ["--dense", "16x16"] if "--dense" in arguments else ["--input", shape]
        size = [] if "model.safetensors" in arguments else size
        return [*arguments, "--batch", "1", *size, "--milliseconds", "0"]
    return [*arguments, "--epochs", "1"] if arguments[0] in ("train", "demo") else arguments


def exit_status(arguments):
    try:
        return cli.main(arguments)
    except SystemExit as leaving:
        return leaving.code


def run_command(arguments, only_parse):
    with pytest.MonkeyPatch.context() as patch:
        for name in cli.COMMANDS if only_parse else ():
            patch.setattr(f"minidl.cli.{name}.run", lambda args: 0)
        assert exit_status(shortened(arguments)) == 0, f"failed: minidl {shlex.join(arguments)}"


@md.use_backend("cpu")  # a page may set another
def run_page(text, capsys):
    source = Path("page.md").resolve()  # tracebacks quote it, and Numba caches kernels beside it
    source.write_text(text, "utf-8")
    namespace, found = {"__name__": "__main__"}, list(blocks(text))
    assert 2 * len(found) == len(re.findall(r"(?m)^ *```", text)), "a block was not understood"
    for block in found:
        if block.mark.startswith("file: "):
            Path(block.mark.removeprefix("file: ")).write_text(block.code, "utf-8")
    for block in found:
        exempt = block.mark.startswith("not run")
        assert block.mark in EXEMPT or not exempt, f"the marks that exempt a block are {EXEMPT}"
        if block.language in PYTHON:
            code = compile("\n" * block.line + block.code, str(source), "exec")
            if not exempt:
                capsys.readouterr()
                exec(code, namespace)
                printed = capsys.readouterr().out
                assert block.output in (None, printed), f"line {block.line} prints:\n{printed}"
        elif block.language in SHELL:
            for arguments in commands(block):
                run_command(arguments, only_parse=exempt or "cuda" in arguments)
        else:
            assert block.language, f"the block at line {block.line} names no language"


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """What the pages take a reader to have."""
    folder, rng = tmp_path_factory.mktemp("stand-ins"), np.random.default_rng(0)
    names = [f"photos/{kind}/{n}.jpg" for kind in ("cats", "dogs") for n in range(3)]
    for name in [*names, "new-photos/1.jpg", "photo.jpg"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (72, 96, 3), np.uint8)).save(folder / name)
    table = np.column_stack([np.arange(10) % 2, rng.integers(0, 256, (10, 784))])
    np.savetxt(folder / "digits.csv", table, "%d", ",")
    photos = md.data.image_folder(folder / "photos", 28)
    model = md.models.small_cnn(2, input_shape=photos.shape)
    md.save(model, folder / "model.safetensors", like=photos)
    return folder


@pytest.fixture(scope="module")
def weights_folder(tmp_path_factory):
    """Random weights, in the form of the published ones that the pages use."""
    folder = tmp_path_factory.mktemp("weights")
    for name in "resnet18", "mobilenet_v2", "efficientnet_b0":
        save_file(as_timm_saves(name), folder / WEIGHTS[name].file_name)
    return folder


@pytest.fixture
def readers_folder(stand_ins, weights_folder, tmp_path, monkeypatch):
    shutil.copytree(stand_ins, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINIDL_DATA", str(weights_folder))
    monkeypatch.setenv("MINIDL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("pooch.retrieve", lambda url, *_: pytest.fail(f"a page downloads {url}"))
    monkeypatch.setattr(measure, "keep_freed_memory", lambda: None)  # it would outlast the test


@pytest.mark.parametrize("page", PAGES)
def test_snippets_and_commands_run(page, readers_folder, capsys, request):
    text = read(page)
    if "import torch" in text:
        request.getfixturevalue("torch")
    if "torch.onnx" in text or "minidl export " in text:
        request.getfixturevalue("onnx")
    if re.search(r"minidl train (?!.*cuda).*-o model\.safetensors", text):
        Path("model.safetensors").unlink()
    run_page(text, capsys)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("```python\nprint(1)\n```\n\n```text\n2\n```", AssertionError),
        ("- In a list:\n\n  ```python\n  md.seed(0)\n  ```", NameError),
        ("<!-- not run: needs a GPU -->\n```python\nprint(\n```", SyntaxError),
        ("<!-- not run: broken -->\n```python\npass\n```", AssertionError),
        ("```sh\nminidl summary absent.safetensors  # a comment\n```", AssertionError),
        ("```sh\nminidl demo --device cuda --no-such-option\n```", AssertionError),
    ],
)
def test_a_wrong_page_is_caught(text, error, readers_folder, capsys):
    with pytest.raises(error):
        run_page(text, capsys)


def test_the_guides_snippets_run_what_each_step_says_to_read():
    namespace, checked = {}, 0
    for section in read("docs/guide.md").split("\n## ")[:7]:
        ran = set()

        def note(frame, event, _, ran=ran):
            file = frame.f_code.co_filename.removeprefix(f"{ROOT}{os.sep}").replace(os.sep, "/")
            ran.add((file, frame.f_code.co_qualname))

        with md.use_backend("reference" if namespace else "cpu"):
            sys.setprofile(note)
            try:
                for block in (block for block in blocks(section) if block.language in PYTHON):
                    exec(block.code, namespace)
            finally:
                sys.setprofile(None)
            assert md.Tensor(0).backend is get_backend("reference")
        for names, link in re.findall(
            r"([^\[]*)\[.*?\]\(\.\./(.*?)\)", section.partition("**Read**")[2]
        ):
            for name in re.findall(r"`(.*?)`", names):
                is_op = name[0].isupper() and "." not in name
                for function in [f"{name}.forward", f"{name}.backward"] if is_op else [name]:
                    assert (link, function) in ran, f"{function} in {link} never runs"
                    checked += 1
    assert checked > 20


def test_the_labs_kernel_pads_and_sits_out_strides(readers_folder, capsys):
    (kernel,) = (block for block in blocks(read("docs/lab.md")) if block.mark == "file: my.py")
    Path("my.py").write_text(kernel.code, "utf-8")
    arguments = shortened(["bench", "--rungs", "numpy-im2col", "--kernel", "my.py:conv", "--json"])
    for option, status in ("--padding", "ok"), ("--stride", "unsupported"):
        assert cli.main([*arguments, option, "2"]) == 0
        assert json.loads(capsys.readouterr().out)["results"][1]["status"] == status


@pytest.mark.parametrize("page", PAGES)
def test_names_and_options_that_are_mentioned_exist(page, capsys):
    text = read(page)
    for name in re.findall(r"(?<![\w/.-])md\.(\w+(?:\.\w+)*)", text):
        reduce(getattr, name.split("."), md)
    for command, rest in re.findall(r"`minidl ([a-z]+)([^`]*)`", FENCE.sub("", text)):
        assert exit_status([command, "--help"]) == 0, command
        options = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
        assert set(re.findall(r"--[\w-]+", rest)) <= options


def anchors(page):
    """GitHub's names for a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", read(page)))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", read(page)))
    for link in map(urlsplit, re.findall(r'(?:\]\(|(?:src|href)=")([^\s)"]+)', prose)):
        if not link.scheme:
            target = (ROOT / page).parent / unquote(link.path) if link.path else ROOT / page
            assert target.exists(), link.path
            assert not link.fragment or link.fragment in anchors(target), link.geturl()


def test_the_api_reference_is_up_to_date():
    assert read("docs/api.md") == api_page.page(), "run python -m tests.api_page"
