"""An exported file gives in ONNX Runtime what its model gives in minidl."""

import getpass
import importlib
import importlib.util
import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import minidl as md
from benchmarks.contenders.with_minidl import module
from benchmarks.networks import NETWORKS
from minidl import data, nn
from minidl.nn.graph_functions import FUNCTIONS
from minidl.onnx.exporting.steps import CONVERTERS
from tests.arrays import assert_close, normal
from tests.conftest import require
from tests.test_trace import Custom, many

NORMALIZE = data.transforms.Normalize((0.2, 0.5, 0.4), (0.3, 0.2, 0.6))


@pytest.fixture(autouse=True)
def _reference():
    with md.use_backend("reference"):
        yield


@pytest.fixture
def export(onnx, tmp_path):
    require(importlib.util.find_spec("onnxruntime"), "ONNX Runtime")
    runtime = importlib.import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3

    class Exported:
        def __init__(self, model):
            md.export(model, path := tmp_path / "model.onnx")
            self.path, self.proto = path, onnx.load(path)
            self.session = runtime.InferenceSession(path, options)
            self.ops = [node.op_type for node in self.proto.graph.node]
            self.info = json.loads(self.session.get_modelmeta().custom_metadata_map["minidl"])

        def __call__(self, *inputs):
            names = (each.name for each in self.session.get_inputs())
            given = (x.transpose(0, 3, 1, 2) if x.ndim == 4 else x for x in inputs)
            results = self.session.run(None, dict(zip(names, given, strict=True)))
            return [y.transpose(0, 2, 3, 1) if y.ndim == 4 else y for y in results]

    return Exported


def pixels(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


def assert_same(file, model, batches=(1, 5), prepare=lambda x: x):
    for batch in batches:
        x = pixels(batch, *model.input_shape)
        with model.evaluating():
            expected = nn.programs.tensors_in(model(prepare(x)))
        for actual, y in zip(file(x), expected, strict=True):
            assert actual.dtype == ("float32" if y.dtype.kind == "f" else y.dtype)
            assert_close(actual.astype(float), y.numpy().astype(float), 2e-5)


def as_if_trained(model):
    """A new residual block has a scale of 0, which would hide any mistake in it."""
    rng = np.random.default_rng(0)
    for name, tensor in model.state().items():
        if tensor.ndim == 1:
            centre = 0.8 if name.endswith(("weight", "var")) else 0
            tensor.replace(rng.uniform(centre - 0.2, centre + 0.2, len(tensor)).astype("float32"))
    return model


def either_layout(function, channels_first):
    """The input is NCHW in the file, and a reshape leaves it NHWC."""

    def forward(m, x):
        x = 4 * x - 2
        return function(m, x if channels_first else x.reshape(-1, 3).reshape(x.shape))

    return Custom(forward).build((8, 7, 3))


def test_every_function_has_its_nodes():
    assert not FUNCTIONS.keys() - CONVERTERS.keys()


def awkward(m, x):
    w, b, row = normal(2, 3, 1, 3), m.weight, x.mean((1, 2))
    sides = [(0, 0), (1, 2), (9, 1), (0, 0)]
    return (
        *(x, x, b, b * 2, x.T, x.transpose(0, 3, 1, 2) + 1, x + x.transpose(0, 2, 1, 3)[:, :1, :7]),
        *(x[0], x[:, -1, ::-1, 1:], x[:, None, 2:-1:2, 0], x[..., [2, 0]], x[:, [[0, 1], [2, -1]]]),
        *(x[:, [0, 1], :, [2, 1]], x[:, 0, :, [2, 1]], x[:, [0, 1], None, 2], x[..., None]),
        *(x[:, normal(8, 7) > 0], (x > 0)[..., 0], x[:, :, 0, 0], x * x[0, 0], x * x.sum()),
        *(x.argmax(), x.argmax(-1) == 1, x.argmax(1) * 2, (x > 0).sum(3), (x > 0) == (x > 1)),
        *(x.var(0), x.std((0, 2), ddof=1), x.max((0, 3), keepdims=True), row @ row.T, row @ b),
        *(x.clip(0), x.clip(None, 0.5), md.where(x, 1, 0), x.to(dtype="int64"), 2**x),
        *(*md.split(x, 3, axis=3), *md.split(x, [1]), md.stack([x, -x], 2), x * row[:, None, None]),
        *(md.pad(x, sides, mode=mode) for mode in ("reflect", "symmetric", "edge", "wrap")),
        *(md.pad(x, [(0, 0), (1, 2), (2, 0), (0, 0)], mode="reflect"), md.pad(x, 1)),
        *(md.upsample2d(x, 3), md.upsample2d(x, (1.7, 0.6)), md.upsample2d(x, size=(20, 13))),
        *(md.upsample2d(x, s, mode="bilinear") for s in (2, 0.5, (1.7, 2.3), (1.05, 2))),
        *(md.upsample2d(x, size=size, mode="bilinear") for size in (1, (3, 9), 23)),
        *(
            md.conv2d(x, w, stride=(2, 3), padding="same", groups=3),
            md.conv2d(x, x[:1, :2, :2].T.transpose(1, 2, 0, 3)),
        ),
        *(md.conv_transpose2d(x, w, b, stride=s, padding="same", groups=3) for s in (1, 2, 4)),
        md.conv_transpose2d(x, w, stride=2, dilation=2, padding=((0, 1), (2, 0)), output_padding=1),
        *(md.avg_pool2d(x, 3, stride=2, padding="same"), md.max_pool2d(x, (8, 7))),
        md.im2col(x, (2, 3), padding="same", dilation=2, stride=(1, 2)),
        *(md.layer_norm(row, b, b), md.group_norm(x[:, 0], b, b, groups=1), md.softmax(x, 0)),
        md.batch_norm(x[:, 0], b, b, b, md.Tensor([1.0, 2, 3]), training=False),
        md.dense(md.flatten(x), normal(168, 3), b),
    )


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("function", [many, awkward])
def test_every_function_in_either_layout(export, function, channels_first):
    model = either_layout(function, channels_first)
    assert_same(export(model), model, batches=(1, 5) if function is many else (2, 5))


def tutorial(name):
    """On smaller pictures, where the weights would run to 160 MB."""
    shape = NETWORKS[name].input_shape
    shape = (*(min(n, 64) for n in shape[:2]), shape[2]) if len(shape) == 3 else shape
    return nn.Sequential(*map(module, NETWORKS[name].layers), input_shape=shape)


def ready_made(name):
    return getattr(md.models, name)(5, input_shape=(32, 32, 3))


READY_MADE = [*md.models.registry.READY_MADE, "unet"]


@pytest.mark.parametrize(
    ("build", "name"),
    [*((tutorial, name) for name in NETWORKS), *((ready_made, name) for name in READY_MADE)],
)
def test_networks_need_no_transpose_and_come_back(export, build, name):
    model = as_if_trained(build(name))
    file = export(model)
    assert "Transpose" not in file.ops
    assert_same(file, model)
    loaded, x = md.load(file.path), pixels(5, *model.input_shape)
    assert_close(loaded(x).numpy(), *file(x))


def test_a_classifier_of_normalised_pictures_comes_back(onnx, tmp_path):
    model = md.models.small_cnn(2, input_shape=(8, 8, 3))
    model.classes, model.task = ["cat", "dog"], "classification"
    model.preprocessing = data.Preprocessing((8, 8), transform=NORMALIZE)
    Image.fromarray((pixels(9, 12, 3) * 255).astype("uint8")).save(photo := tmp_path / "photo.png")
    md.export(model, path := tmp_path / "model.onnx")
    loaded = md.load(path)
    assert (loaded.classes, loaded.task) == (model.classes, model.task)
    assert_close(*(md.predict(m, [photo]).probabilities for m in (loaded, model)))


def test_norms_between_convolutions_need_no_transpose(export):
    layers = nn.LayerNorm(), nn.GELU(), nn.Upsample2D(2), nn.GroupNorm(2), nn.Softmax()
    model = nn.Sequential(nn.Conv2D(4, 3), *layers, nn.Conv2D(2, 3), input_shape=(6, 7, 3))
    file = export(as_if_trained(model))
    assert "Transpose" not in file.ops
    assert_same(file, model)


def test_names_and_metadata(export):
    model = md.models.resnet18(2, input_shape=(32, 40, 3))
    model.classes, model.task, model.input_range = ["cat", "é"], "classification", (0, 255)
    file = export(model)
    facts = {"classes": ["cat", "é"], "task": "classification", "input_range": [0, 255]}
    assert file.info == facts | {"preprocessing": None}
    ends = [(x.name, x.shape) for x in file.session.get_inputs() + file.session.get_outputs()]
    assert ends == [("input", ["batch", 3, 32, 40]), ("output", ["batch", 2])]
    assert {tensor.name for tensor in file.proto.graph.initializer} == set(model.state())
    assert {node.name.split("/")[0] for node in file.proto.graph.node} <= {
        *dict(model.named_modules())
    }
    del file.proto.graph.initializer[:]
    assert not any(s in str(file.proto) for s in (getpass.getuser(), str(Path.cwd()), ".py"))
    assert model.training


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("has_layer", [False, True])
@pytest.mark.parametrize("has_step", [False, True])
def test_the_file_takes_plain_pixels(export, mode, has_layer, has_step):
    step = NORMALIZE if mode == "RGB" else data.transforms.Normalize([0.3], [0.2])
    recipe = data.Preprocessing((9, 8), mode, transform=[step] * has_step)
    layers = [md.models.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.1))] * has_layer
    model = nn.Sequential(*layers, nn.Conv2D(2, 3, padding=1), input_shape=recipe.shape)
    md.models.set_preprocessing(model, recipe)
    file = export(model)
    assert_same(file, model, prepare=lambda x: np.stack([*map(step, x)]) if has_step else x)
    assert file.ops == ["Mul", "Add"] * (has_layer or has_step) + ["Conv"]
    assert all(np.prod(t.dims) <= 3 for t in file.proto.graph.initializer if "weight" not in t.name)
    assert data.Preprocessing.from_json(file.info["preprocessing"]) == replace(recipe, transform=())
    assert file.info["input_range"] == [0, 1]


class Pair(nn.Module):
    """Only one branch on the picture has a Normalize layer, and one layer is called twice."""

    def __init__(self):
        self.normalize, self.conv = md.models.Normalize([0.5] * 3, [0.1] * 3), nn.Conv2D(2, 3)

    def forward(self, picture, table):
        maps = self.conv(self.normalize(picture)) - 2 * self.conv(picture)
        return maps, md.concatenate([md.flatten(maps), table], 1)


def test_several_inputs_and_outputs(export):
    model, x, table = Pair().build((5, 6, 3), (4,)), pixels(3, 5, 6, 3), pixels(3, 4)
    md.models.set_preprocessing(model, data.Preprocessing((5, 6), transform=NORMALIZE))
    file, expected = export(model), model(np.stack([*map(NORMALIZE, x)]), table)
    for actual, y in zip(file(x, table), expected, strict=True):
        assert_close(actual, y.numpy())
    assert file.info["input_range"] == [[0, 1], None]


def test_float64_becomes_float32(export):
    model = md.models.lenet(3).to(dtype="float64")
    assert_same(export(model), model)


def test_a_model_on_the_gpu(export, cuda):
    model = md.models.small_cnn(3, input_shape=(8, 8, 1))
    assert_same(export(model.to("cuda")), model.to("cpu"))


def test_refusals(onnx, tmp_path, monkeypatch):
    model, path = md.models.lenet(), tmp_path / "model.onnx"
    Image.new("L", (4, 4)).save(picture := tmp_path / "cat.png")
    with pytest.raises(FileExistsError, match="is a picture"):
        md.export(model, picture)
    with pytest.raises(ValueError, match=r"must end in \.onnx"):
        md.export(model, tmp_path / "model.safetensors")
    with pytest.raises(TypeError, match="the model first"):
        md.export(path, model)
    with pytest.raises(ValueError, match=r"model\.build"):
        md.export(nn.Dense(2), path)
    with pytest.raises(md.TraceError, match="reads a tensor's values"):
        md.export(Custom(lambda m, x: x if x.sum() > 0 else -x).build((3,)), path)
    with pytest.raises(ValueError, match="on integers"):
        md.export(Custom(lambda m, x: ~x.argmax(1)).build((3,)), path)
    with pytest.raises(ValueError, match="leaves the size"):
        md.export(nn.Upsample2D(1.1, mode="bilinear").build((4, 4, 1)), path)
    with pytest.raises(ValueError, match="batch for an axis of an image"):
        md.export(Custom(lambda m, x: md.max_pool2d(x[None], 1)).build((4, 1)), path)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"pip install onnx"):
        md.export(model, path)
    assert [*tmp_path.iterdir()] == [picture]


def test_the_command(cli, onnx, monkeypatch):
    md.save(md.models.lenet(), "model.safetensors")
    assert cli("export model.safetensors -o m.onnx") == (0, "Wrote m.onnx (1.7 MB)\n", "")
    assert onnx.load("m.onnx").graph.node[0].op_type == "Conv"
    monkeypatch.setitem(sys.modules, "onnx", None)
    status, _, errors = cli("export model.safetensors -o m.onnx")
    assert status == 1 and "pip install onnx" in errors
