"""Files that are written here node by node: Keras's habits, metadata, damage and excess."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import minidl as md
from minidl import nn
from minidl.data.transforms import IMAGENET_MEAN, IMAGENET_STD

CLASSIFIER = "g = GlobalAveragePool(x) y = Flatten(g)"  # a class for each colour


@pytest.fixture
def write(onnx, tmp_path):
    """Writes m.onnx from nodes in ONNX's text form, which lead from x to y."""

    def write(nodes, shape="N, 3, 8, 8", opset=18, metadata=None, **weights):
        header = f'<ir_version: 10, opset_import: ["": {opset}]> g (float[{shape}] x) => (float y)'
        model = onnx.parser.parse_model(f"{header} {{ {nodes} }}")
        for name, array in weights.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
        if metadata is not None:
            model.metadata_props.add(key="minidl", value=metadata)
        onnx.save(model, tmp_path / "m.onnx")
        return tmp_path / "m.onnx"

    with md.use_backend("reference"):
        yield write


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def test_keras_stays_nhwc_and_its_arithmetic_goes_into_the_convolution(write, onnx):
    from onnx.reference import ReferenceEvaluator

    path = write(
        "a = Transpose<perm = [0, 3, 1, 2]>(x) b = Conv(a, w) c = Transpose<perm = [0, 2, 3, 1]>(b)"
        " d = Mul(c, const_fold_1) e = Add(d, const_fold_2) f = Add(e, three)"
        " g = Clip(f, zero, six) h = Div(g, six) y = Mul(e, h)",
        "N, 7, 8, 3",
        w=normal(4, 3, 3, 3),
        const_fold_1=normal(4),
        const_fold_2=normal(1, 4),
        **dict(zip(["zero", "three", "six"], np.float32([0, 3, 6]))),
    )
    model, x = md.load(path), normal(2, 7, 8, 3)
    (expected,) = ReferenceEvaluator(onnx.load(path)).run(None, {"x": x})
    np.testing.assert_allclose(model(x).numpy(), expected, atol=1e-5)
    assert [type(part) for _, part in model.members()] == [nn.Conv2D, nn.HardSwish]
    assert len(model.program().steps) == 2


def test_a_layer_that_is_called_twice_keeps_one_set_of_weights(write):
    model = md.load(write("a = Conv(x, w) y = Conv(a, w)", w=normal(3, 3, 1, 1)))
    assert len(model.parameters()) == 1


def test_a_mask_is_folded_and_not_trained(write):
    nodes = "a = Conv(x, w) m = ScatterND(zeros, i, u) y = Add(a, m)"
    mask = {"zeros": np.zeros((2, 2), "f"), "i": [[0, 1], [1, 0]], "u": np.float32([-9, -9])}
    model = md.load(write(nodes, "1, 1, 2, 2", w=normal(1, 1, 1, 1), **mask))
    assert model(np.zeros((1, 2, 2, 1))).numpy().ravel().tolist() == [0, -9, -9, 0]
    assert len(model.parameters()) == 1


def test_a_pool_with_much_padding_can_be_saved(write, tmp_path):
    path = write("y = MaxPool<kernel_shape = [3, 3], pads = [2, 2, 2, 2]>(x)", "1, 1, 1, 1")
    md.save(md.load(path), tmp_path / "m.safetensors")
    y = md.load(tmp_path / "m.safetensors")(np.full((2, 1, 1, 1), -5.0))
    np.testing.assert_array_equal(y.numpy(), np.full((2, 3, 3, 1), -5))


@pytest.mark.parametrize("batch", ["N", "4"])
def test_a_graph_that_mixes_examples_is_refused(write, batch):
    path = write("m = ReduceMean(x, first) y = Sub(x, m)", f"{batch}, 5", first=[0])
    with pytest.raises(ValueError, match="depends on the rest of the batch"):
        md.load(path)


@pytest.mark.parametrize(
    ("nodes", "options", "message"),
    [
        ("a = Tan(x) b = Det(a) y = my.Own(b)", {}, "lacks: Det, Tan, my.Own"),
        ("y = Softmax(x)", {"opset": 11}, "opset 11, and minidl reads 13 to"),
        ("y = Relu(x)", {"opset": 99}, "opset 99"),
        ("y = Relu(a) a = Relu(y)", {}, "damaged.*out of order"),
        ("a = Relu(x)", {}, "nothing computes its output"),
        ("y = Relu<slope = 2>(x)", {}, "damaged.*slope"),
        ("y = Conv(x, w)", {"w": normal(4, 5, 3, 3)}, "Conv at 'y': .* expect 5 input channels"),
        ("y = Conv<strides = [0, 0]>(x, w)", {"w": normal(4, 3, 3, 3)}, "Conv at 'y': stride"),
        ("y = Conv(x, x)", {}, "does not support weights.* that depend on the input"),
        ("y = Gather<axis = 1>(x, i)", {"i": [3]}, "out of range"),
        ("a = ArgMax(x) b = Add(a, a) y = Div(b, a)", {}, "Add at 'b': .* on integer values"),
        (CLASSIFIER, {"metadata": "{"}, "metadata is damaged"),
        (CLASSIFIER, {"metadata": "[]"}, "metadata is damaged"),
        (CLASSIFIER, {"metadata": '{"classes": "abc"}'}, "classes must be a list"),
        (CLASSIFIER, {"metadata": '{"task": "magic"}'}, "task, 'magic', is unknown"),
        (CLASSIFIER, {"metadata": '{"preprocessing": {}}'}, "bad preprocessing"),
    ],
)
def test_a_bad_graph_gets_a_clear_error(write, nodes, options, message):
    with pytest.raises(ValueError, match=f"cannot load .*m.onnx: .*{message}"):
        md.load(write(nodes, **options))


def test_damaged_bytes_give_a_model_or_a_value_error(write):
    nodes = "a = Conv<pads = [1, 1, 1, 1]>(x, w) b = MaxPool<kernel_shape = [2, 2]>(a) "
    path = write(nodes + "y = Reshape(b, s)", w=normal(1, 3, 1, 1), s=[0, -1])
    whole, refused = path.read_bytes(), 0
    for i in range(len(whole)):
        for contents in whole[:i], whole[:i] + bytes([whole[i] ^ 1 << i % 8]) + whole[i + 1 :]:
            path.write_bytes(contents)
            try:
                md.load(path)
            except ValueError as error:
                refused += str(error).startswith("cannot load")
    assert refused > len(whole)


@pytest.mark.parametrize("place", ["../outside", "{folder}/outside", "link", "absent"])
def test_weights_are_read_only_from_beside_the_file(write, onnx, tmp_path, place):
    model = onnx.load(write("y = Conv(x, w)", w=normal(4, 3, 1, 1)))
    (inner := tmp_path / "inner").mkdir()
    (weights,) = model.graph.initializer
    for file in tmp_path / "outside", inner / "beside":
        file.write_bytes(weights.raw_data)
    (inner / "link").symlink_to(tmp_path / "outside")
    weights.ClearField("raw_data")
    weights.data_location = weights.EXTERNAL
    location = weights.external_data.add(key="location", value="beside")
    (inner / "m.onnx").write_bytes(model.SerializeToString())
    assert md.load(inner / "m.onnx").parameters()[0].shape == (1, 1, 3, 4)
    location.value = place.format(folder=tmp_path)
    (inner / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="cannot read 'w'"):
        md.load(inner / "m.onnx")


UNDER_A_CAP = """
import resource, sys
import onnx, minidl as md
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
for path in sys.argv[1:]:
    try:
        md.load(path)
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_what_is_too_large_is_refused_before_it_is_made(write, onnx, tmp_path):
    huge, big, one = [1, 3, 10**5, 10**5], [1, 3, 6000, 6000], normal(1, 1, 1, 1)
    doubling = " ".join(f"c{i + 1} = Concat<axis = 0>(c{i}, c{i})" for i in range(40))
    chain = " ".join(f"c{i + 1} = Relu(c{i})" for i in range(20_000))
    outer = {"a": normal(10**5, 1), "b": normal(1, 10**5)}
    graphs = [
        ("c = ConstantOfShape(s) y = Add(x, c)", {"s": huge}),
        ("c = ConstantOfShape(s) d = Exp(c) y = Add(x, d)", {"s": big}),
        ("c = Expand(one, s) y = Add(x, c)", {"s": huge, "one": one}),
        ("c = Tile(one, s) y = Add(x, c)", {"s": big, "one": one}),
        ("y = Tile(x, s)", {"s": huge}),
        ("c = Range(a, b, a) y = Gather(x, c)", {"a": 1, "b": 10**12}),
        ("c = Add(a, b) y = Add(x, c)", outer),
        ("c = MatMul(a, b) y = Add(x, c)", outer),
        (f"{doubling} y = Add(x, c40)", {"c0": one}),
        (f"c0 = Relu(x) {chain} y = Relu(c20000)", {}),
        ("y = Pad(x, p)", {"p": [0, 0, 0, 0, *huge]}),
        ("y = Resize(x, , , s)", {"s": huge}),
        ("y = ConvTranspose<strides = [9999, 9999]>(x, w)", {"w": normal(3, 3, 1, 1)}),
        ("y = Relu(x)", {"shape": str(huge)[1:-1]}),
    ]
    paths = [write(g, **more).rename(tmp_path / f"{i}.onnx") for i, (g, more) in enumerate(graphs)]
    model = onnx.load(write("y = Add(x, w)", w=one))
    model.graph.initializer[0].dims[:] = huge
    onnx.save(model, tmp_path / "m.onnx")
    command = [sys.executable, "-c", UNDER_A_CAP, *paths, tmp_path / "m.onnx"]
    lines = subprocess.check_output(command, text=True, timeout=120).splitlines()
    assert ["limit" in line for line in lines] == [True] * (len(graphs) + 1), lines


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ModuleNotFoundError, match='extra "onnx"'):
        md.load("m.onnx")


# The commands


@pytest.fixture
def photo(tmp_path):
    Image.new("RGB", (20, 10), (51, 204, 102)).save(tmp_path / "photo.png")
    return np.array([0.2, 0.8, 0.4])


def test_metadata_says_how_to_prepare_pictures(write, cli, photo):
    recipe = md.data.Preprocessing((8, 8)).to_json()
    info = {"classes": [*"rgb"], "task": "multilabel", "preprocessing": recipe}
    model = md.load(write(CLASSIFIER, metadata=json.dumps(info | {"input_range": [0, 1]})))
    assert (model.classes, model.task, model.input_range) == ([*"rgb"], "multilabel", (0, 1))
    assert md.predict(model, "photo.png").names == ["g"]
    assert cli("predict m.onnx photo.png")[0] == 0
    assert "drop --normalize" in cli("predict m.onnx photo.png --normalize 0..1")[2]


def test_a_foreign_file_is_not_guessed_at(write, cli, photo):
    with pytest.raises(ValueError, match=r"set model\.preprocessing"):
        md.predict(md.load(write(CLASSIFIER)), "photo.png")
    for command in "predict m.onnx photo.png", "explain m.onnx photo.png -o page.html":
        status, _, errors = cli(command)
        assert status == 1 and "add --normalize" in errors


@pytest.mark.parametrize(
    ("how", "mean", "std"),
    [
        ("0..1", 0, 1),
        ("-1..1", 0.5, 0.5),
        ("0..255", 0, 1 / 255),
        ("imagenet", IMAGENET_MEAN, IMAGENET_STD),
        (".5,.4,.3/.2", (0.5, 0.4, 0.3), 0.2),
    ],
)
def test_normalize_scales_the_picture(write, cli, photo, how, mean, std):
    write(CLASSIFIER, metadata='{"task": "regression"}')
    (record,) = json.loads(cli(f"predict m.onnx photo.png --json --normalize {how}")[1])
    np.testing.assert_allclose(record["values"], (photo - mean) / std, rtol=1e-5)


@pytest.mark.parametrize("how", ["yes", "1..0", "1..1", "123,116,103/58,57,57", ".5/0"])
def test_a_bad_normalize_is_refused(cli, how):
    assert cli(f"predict m.onnx photo.png --normalize {how}")[0] == 2


def test_classes_are_read_as_people_save_them(write, cli, photo):
    write(CLASSIFIER)
    command, names = "predict m.onnx photo.png --json --normalize 0..1 --classes", Path("names.txt")
    names.write_text("crane\r\ngrün, hell \r\ncrane\r\n\r\n", "utf-8-sig")
    (record,) = json.loads(cli(command, names)[1])
    assert [*record["probabilities"]] == ["crane", "grün, hell", "crane (2)"]
    assert "1000 name(s), one a line, but the model has 3" in cli(command, "imagenet")[2]
    names.write_text("a\nb\nc", "utf-16")
    assert "not UTF-8" in cli(command, names)[2]


def test_summary_and_explain_take_a_size(write, cli, photo):
    write("a = Conv(x, w) g = GlobalMaxPool(a) y = Flatten(g)", "N, 3, H, W", w=normal(4, 3, 3, 3))
    assert "--size" in cli("summary m.onnx")[2]
    assert "Conv2D" in cli("summary m.onnx --size 9x12")[1]
    assert cli("explain m.onnx photo.png -o page.html --size 9 --normalize imagenet")[0] == 0
    assert "conv2d" in Path("page.html").read_text("utf-8")
