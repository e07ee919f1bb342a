import itertools
import json
import os
import random
import struct
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import minidl as md
from minidl import nn, saving
from minidl.files import PARTIAL
from minidl.saving import files

GOOD = Path(__file__).with_name("version1.safetensors")
ODD_VALUES = [None, True, -1, 0, 3, 2**31 - 1, 10**400, 0.5, float("nan"), "", "head", "a\nb"]
ODD_VALUES += [[], [[]], [2**31 - 1] * 3, ["x"], {}, {"0": ""}, "backbone.1.weight", "Dense"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def write(path, arrays, text):
    path.write_bytes(safetensors.numpy.save(arrays, {"minidl": text}))


def refusal(path):
    """The message that loading fails with, or None. It is one line, and needs little memory."""
    tracemalloc.start()
    try:
        md.load(path)
    except ValueError as error:
        assert str(path) in str(error)
        assert str(error).isprintable()
        return str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2**24
    return None


def test_a_file_cut_short_or_with_more_after_it(path):
    whole = GOOD.read_bytes()
    for length in [*range(12), *range(12, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:length])
        assert ("cut short" if length > 8 else "not a safetensors file") in refusal(path)
    path.write_bytes(whole + b"more")
    assert "damaged" in refusal(path)


def test_files_that_are_something_else(path, tmp_path):
    safetensors.numpy.save_file({"w": np.ones(2)}, path)
    assert "minidl did not write it" in refusal(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        md.load(tmp_path / "absent")
    with pytest.raises(OSError, match=tmp_path.name):
        md.load(tmp_path)


@pytest.mark.parametrize("dtype", ["BF16", "F8_E4M3"])
def test_a_number_type_that_numpy_lacks(path, dtype):
    tensor = {"dtype": dtype, "shape": [1 if dtype == "BF16" else 2], "data_offsets": [0, 2]}
    header = json.dumps({"__metadata__": {"minidl": "{}"}, "w": tensor}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + b"00")
    assert refusal(path)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (["version"], 3, "version 3.*upgrade"),
        (["classes"], [["a"]], "classes"),
        (["preprocessing", "size"], [10**5, 10**5], "size"),
        (["modules", "", "input_shape"], [10**5, 10**5, 3], "input shape"),
        (["modules", "head", "arguments"], {"input_shape": [10**9]}, "do not belong"),
        (["modules", "head", "children", "0"], "", "nested more than 64|more than 10,000"),
        (["modules", "head.0", "type"], "os.system", "unknown type 'os.system'"),
        (["modules", "head.6", "arguments", "units"], 2**30, r"head.6.weight.*\(4, 3\)"),
        (["modules", "head.6", "arguments", "use_bias"], False, "no tensor 'head.6.bias'"),
        (["modules", "head.6", "tensors", "bias"], "gone", "'gone' is missing"),
        (["modules", "backbone.1", "arguments", "padding"], 10**6, "pads by more"),
        (["modules", "backbone.1", "arguments", "stride"], "far", "stride"),
    ],
)
def test_an_inconsistent_description(path, place, value, message):
    arrays, info = saving.read_file(GOOD)
    holder = info
    for key in place[:-1]:
        holder = holder[key]
    holder[place[-1]] = value
    write(path, arrays, json.dumps(info))
    assert refusal(path)
    with pytest.raises(ValueError, match=message):
        md.load(path)


def test_sharing_cannot_make_a_small_file_a_huge_network(path):
    arrays, info = saving.pack(nn.Sequential())
    template, names = info["modules"][""], ["", *map(str, range(50))]
    for name, inner in itertools.pairwise(names):
        info["modules"][name] = template | {"children": {"0": inner, "1": inner}}
        info["modules"][inner] = template
    write(path, arrays, json.dumps(info))
    assert "more than 10,000 layers" in refusal(path)


def test_limits_on_metadata(path):
    write(path, {}, "[" * 1_000_000)
    assert "nested too deeply" in refusal(path)
    write(path, {}, " " * files.MAX_HEADER + "{}")
    assert "over the limit" in refusal(path)
    with pytest.raises(ValueError, match="metadata is over"):
        saving.write_file(path, {}, {"notes": " " * files.MAX_HEADER})


def slots(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


@pytest.mark.parametrize("good", [GOOD, GOOD.with_stem("graph_v2")])
def test_fuzzed_descriptions_load_and_save_again_or_are_refused(path, good):
    rng, refused = random.Random(0), 0
    for _ in range(400):
        arrays, info = saving.read_file(good)
        holder, key = rng.choice(list(slots(info)))
        if rng.random() < 0.2:
            del holder[key]
        else:
            holder[key] = rng.choice(ODD_VALUES)
        write(path, arrays, json.dumps(info))
        if refusal(path):
            refused += 1
        else:
            saving.pack(md.load(path))
    assert refused > 200


def test_fuzzed_bytes_load_or_are_refused(path):
    rng, refused = random.Random(0), 0
    for _ in range(400):
        contents = bytearray(GOOD.read_bytes())
        contents[rng.randrange(len(contents))] = rng.choice(b'0189-e."[]{},\x00\xff')
        path.write_bytes(contents)
        refused += bool(refusal(path))
    assert refused > 200


def test_a_full_disk_leaves_the_previous_file(path):
    resource = pytest.importorskip("resource")
    saving.write_file(path, {"w": np.ones(3)}, {})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"cannot save .*model\.safetensors"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
        try:
            saving.write_file(path, {"w": np.zeros(2**22)}, {})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saving.read_file(path)[0]["w"].tolist() == [1, 1, 1]
    assert list(path.parent.iterdir()) == [path]


def test_the_contents_reach_the_disk_before_the_name_changes(path, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda _: seen.append(path.exists()))
    saving.write_file(path, {}, {})
    assert seen[0] is False


KILLER = """
import os, signal, sys, time
import numpy as np
from minidl import saving

path = sys.argv[1]
saving.write_file(path, {"w": np.zeros(100_000)}, {"step": 0})
for attempt in range(50):
    if not (child := os.fork()):
        for step in range(1000):
            saving.write_file(path, {"w": np.full(100_000, step)}, {"step": step})
        os._exit(0)
    time.sleep(0.005 + attempt / 3000)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    arrays, info = saving.read_file(path)
    assert (arrays["w"] == info["step"]).all()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_being_killed_50_times_never_loses_the_file(path):
    subprocess.run([sys.executable, "-c", KILLER, path], check=True)


def test_only_long_abandoned_partial_files_are_swept_up(path):
    old, fresh = (path.with_name(PARTIAL.format(digit * 16)) for digit in "01")
    other = path.with_name("notes.partial")
    for file, age in (old, 7200), (fresh, 0), (other, 7200):
        file.touch()
        os.utime(file, (time.time() - age,) * 2)
    saving.write_file(path, {}, {})
    assert set(path.parent.iterdir()) == {path, fresh, other}


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_saving_keeps_links_and_permissions_and_makes_folders(path, tmp_path):
    path.touch(0o600)
    (link := tmp_path / "latest").symlink_to(path)
    saving.write_file(link, {}, {"step": 1})
    assert link.is_symlink()
    assert (saving.read_file(path)[1], path.stat().st_mode & 0o777) == ({"step": 1}, 0o600)
    saving.write_file(tmp_path / "new" / "file", {}, {})
    with pytest.raises(OSError, match="not a writable file"):
        saving.write_file(tmp_path / "new", {}, {})
