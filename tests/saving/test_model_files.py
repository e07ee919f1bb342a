import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

import minidl as md
from minidl import data, nn, optim, saving
from minidl.data import transforms
from minidl.nn.built_in import BUILT_IN
from minidl.runtime import randomness
from minidl.saving import architecture

VERSION_1 = Path(__file__).with_name("version1.safetensors")
RECIPE = data.Preprocessing(
    (9, 9), "RGB", "nearest", [transforms.CenterCrop(8), transforms.Normalize(0.5, 0.25)]
)
X = np.sin(np.arange(2 * 8 * 8 * 3)).reshape(2, 8, 8, 3)


def everything():
    """Each built-in layer and argument, a layer used twice, tied weights and a frozen part."""
    twice = nn.Conv2D(4, 1, init=lambda shape, rng: rng.normal(size=shape) / 2)
    backbone = nn.Sequential(
        md.models.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.4)),
        nn.Conv2D(4, (3, 2), stride=(2, 1), padding=((1, 0), (0, 1)), activation="tanh"),
        nn.BatchNorm(momentum=0.3, eps=1e-3),
        nn.Residual(twice, activation="relu"),
        nn.Residual(
            nn.Conv2D(4, 2, padding="same", dilation=2, groups=2, use_bias=False), shortcut=twice
        ),
        nn.MaxPool2D(3, stride=1, padding=1),
        nn.ReLU(),
        nn.AvgPool2D((1, 2)),
        nn.GlobalAvgPool2D(),
    )
    head = nn.Sequential(
        *(nn.Flatten(), nn.Dropout(0.25), nn.Dense(4, init="he_normal"), nn.Tanh(), nn.Dense(4)),
        *(nn.Sigmoid(), nn.Dense(3), nn.Softmax()),
    )
    model = md.models.ResNet(backbone, head).build((8, 8, 3))
    head[4].weight = head[2].weight
    model.classes, model.preprocessing = ["cat", "Ünï $x$", "犬"], RECIPE
    model(X)  # moves the running statistics
    backbone[2].freeze()
    head[6].bias.requires_grad = False
    return model


def assert_whole(model):
    backbone, head = model.backbone, model.head
    assert (model.classes, model.preprocessing) == (["cat", "Ünï $x$", "犬"], RECIPE)
    assert model.input_shape == (8, 8, 3)
    assert backbone[3].main is backbone[4].shortcut
    assert head[4].weight is head[2].weight
    assert (backbone[2].momentum, backbone[2].eps, head[1].rate) == (0.3, 1e-3, 0.25)
    assert [name for name, m in model.named_modules() if m.frozen] == ["backbone.2"]
    still = [name for name, p in model.named_parameters().items() if not p.requires_grad]
    assert still == ["backbone.2.weight", "backbone.2.bias", "head.6.bias"]
    assert not any(module.training for module in model.modules())


def same_state(a, b):
    a, b = a.state(), b.state()
    return list(a) == list(b) and all(
        a[n].dtype == b[n].dtype and np.array_equal(a[n], b[n]) for n in a
    )


class Net(nn.Module):
    def __init__(self, units=3):
        self.conv, self.norm, self.rest = nn.Conv2D(2, 3), nn.BatchNorm(), [nn.Dense(units)]
        self.gain = md.Tensor(np.random.default_rng().random(), requires_grad=True)
        self.order = md.Tensor([1, 0])

    def forward(self, x):
        return self.rest[0](md.flatten(self.norm(self.conv(x)))) * self.gain


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture(autouse=True)
def _no_compiling():
    with md.use_backend("reference"):
        yield


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_model_comes_back_whole(path, dtype):
    model = everything().to(dtype=dtype)
    md.save(model, path)
    loaded = md.load(path)
    assert_whole(loaded)
    assert same_state(model, loaded)
    assert np.array_equal(loaded(X), model.eval()(X))


def test_every_public_layer_can_be_saved():
    public = {getattr(nn, name) for name in nn.__all__} - {nn.Module, nn.Graph, nn.observe}
    assert public <= set(BUILT_IN.values())


@pytest.mark.parametrize(("version", "task"), [(1, None), (2, "classification")])
def test_a_file_of_each_version_opens(version, task):
    """Never regenerate these files: they stand for those that people have saved."""
    file = VERSION_1.with_stem(f"version{version}")
    model = md.load(file)
    assert_whole(model)
    assert saving.read_file(file)[1]["version"] == version
    assert (model.task, model.input_range) == (task, (-2, 2))
    expected = [[0.3009667, 0.4343182, 0.2647151], [0.3010736, 0.4344502, 0.2644763]]
    np.testing.assert_allclose(model(X), expected, rtol=1e-5)
    features = [[1.819746, 0.663519, 4.282882, 1.443097], [1.843686, 0.559549, 4.391072, 1.261298]]
    np.testing.assert_allclose(model.backbone(X), features, rtol=1e-5, atol=1e-6)


def test_a_loaded_model_trains_on_as_the_original_does(path):
    model = everything()
    md.save(model, path)
    loaded = md.load(path).train()
    for network in model, loaded:
        md.seed(1)
        md.cross_entropy(network(X), [0, 2]).backward()
        optim.SGD(network.parameters(), 0.5).step()
    assert same_state(model, loaded)
    assert not same_state(model, md.load(path))


def test_loading_runs_no_layer_and_draws_no_random_number(path):
    md.save(everything(), path)
    before = randomness.get_state()
    with nn.observe(lambda *_: pytest.fail("a layer ran")):
        md.load(path)
    assert randomness.get_state() == before


def test_a_transposed_weight(path):
    layer, values = nn.Dense(3).build((2,)), np.arange(6, dtype=np.float32).reshape(3, 2).T
    layer.weight.replace(values)
    assert not layer.weight.numpy().flags.c_contiguous
    md.save(layer, path)
    assert np.array_equal(md.load(path).weight, values)


def test_like_supplies_classes_and_preprocessing_without_changing_the_model(path):
    model = Net().build((8, 8, 3))
    md.save(model, path, like=data.as_dataset((X, ["b", "a"]), preprocessing=RECIPE))
    loaded = md.load(path, into=Net())
    assert (loaded.classes, loaded.preprocessing) == (["a", "b"], RECIPE)
    assert model.classes is model.preprocessing is None


@pytest.mark.parametrize("built", [False, True])
def test_a_custom_module_loads_into_an_instance(path, built):
    model, fresh = Net().build((8, 8, 3)), Net().build((8, 8, 3)) if built else Net()
    model(X)
    md.save(model, path)
    gain = fresh.gain
    assert md.load(path, into=fresh) is fresh
    assert fresh.gain is gain
    assert same_state(model, fresh)
    assert np.array_equal(fresh(X), model.eval()(X))
    assert np.array_equal(md.load(path)(X), fresh(X))
    with pytest.raises(TypeError, match="instance"):
        md.load(path, into=Net)


def test_a_changed_built_in_is_not_saved_as_the_plain_one(path):
    class Dense(nn.Dense):
        def forward(self, x):
            return super().forward(x) * 2

    masked = nn.Dense(2)
    masked.mask = md.Tensor([1.0, 0.0])
    for layer in Dense(2), masked:
        model = nn.Sequential(layer, input_shape=(3,))
        md.save(model, path)
        assert isinstance(md.load(path)[0], nn.Graph)
        assert np.array_equal(md.load(path)(X[:, 0, 0]), model(X[:, 0, 0]))
        assert same_state(model, md.load(path, into=copy.deepcopy(model)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda net: net.rest.__setitem__(0, nn.Dense(4)), r"rest.0.weight.*\(72, 3\).*\(72, 4\)"),
        (lambda net: net.build((9, 8, 3)), r"rest.0.weight.*\(72, 3\).*\(84, 3\)"),
        (lambda net: net.rest.append(nn.Dense(2)), "file has no tensor 'rest.1.weight'"),
        (lambda net: delattr(net, "order"), "model has no tensor 'order'"),
    ],
)
def test_a_model_that_does_not_fit_is_left_alone(path, change, message):
    md.save(Net().build((8, 8, 3)), path)
    other = Net()
    change(other)
    before = copy.deepcopy(other)
    with pytest.raises(ValueError, match=message):
        md.load(path, into=other)
    assert same_state(other, before)


def test_save_refuses_what_would_not_load(path):
    deep = nn.ReLU()
    for _ in range(architecture.MAX_DEPTH + 1):
        deep = nn.Sequential(deep)
    with pytest.raises(ValueError, match="nested more than 64"):
        md.save(deep, path)
    with pytest.raises(RuntimeError, match="build"):
        md.save(Net(), path)
    with pytest.raises(TypeError, match="model first"):
        md.save(path, deep)
    assert not path.exists()


def test_a_checkpoint_with_more_in_it_loads_as_a_model(path):
    model = everything()
    arrays, info = saving.pack(model)
    saving.write_file(path, arrays | {"optimizer/0": np.ones(3)}, info | {"epoch": np.int64(2)})
    assert same_state(model, md.load(path))
    assert saving.read_file(path)[1]["epoch"] == 2


def test_a_pickle_is_never_unpickled(path, tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    path.write_bytes(pickle.dumps(Marker()))
    with pytest.raises(ValueError, match="not a safetensors file"):
        md.load(path)
    assert not (tmp_path / "unpickled").exists()
