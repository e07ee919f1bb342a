"""Small twins of the networks whose exports are awkward to read, against PyTorch."""

import warnings
from collections import Counter
from importlib.util import find_spec

import numpy as np
import pytest

import minidl as md
from minidl import nn
from tests.conftest import require


def nhwc(array):
    return array.transpose(0, 2, 3, 1) if array.ndim == 4 else array


def twins(torch):
    """By name: the layers, and the forward pass over them."""
    tn, F = torch.nn, torch.nn.functional

    def conv(inputs=3, outputs=8, size=3, **options):
        return tn.Conv2d(inputs, outputs, size, **{"padding": size // 2} | options)

    def weight(*shape):
        return tn.Parameter(torch.randn(shape))

    def resnet(m, x):
        x = F.max_pool2d(m.conv1(x).relu(), 3, 2, 1)
        return m.fc(F.adaptive_avg_pool2d((m.layer1(x) + x).relu(), 1).flatten(1))

    def alexnet(m, x):
        x = F.max_pool2d(m.conv(x).relu(), 3, 2, ceil_mode=True)
        a = F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False)
        return m.fc(torch.cat([a, F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)], 1).view(len(x), -1))

    def mobile(m, x):
        x = F.relu6(m.depthwise(F.silu(m.conv(x))))
        return F.hardswish(x * F.hardsigmoid(m.gate(x.mean((2, 3), keepdim=True))))

    def shufflenet(m, x):
        a, b = m.conv(x).chunk(2, 1)
        x = torch.cat([a, m.branch(b)], 1)
        return m.last(x.view(-1, 2, 4, 12, 12).transpose(1, 2).reshape(x.shape))

    def convnext(m, x):
        x = m.conv(x)
        y = m.down(F.gelu(m.up(m.norm(x.permute(0, 2, 3, 1))))).permute(0, 3, 1, 2)
        return x + m.scale * y

    def unet(m, x):
        a = m.norm(m.conv(F.pad(x, (1, 1, 1, 1), "reflect")))
        b = F.max_pool2d(a, 2)
        ways = [{}, {"mode": "bilinear"}, {"mode": "bilinear", "align_corners": True}]
        return torch.cat([a, m.up(b), *(F.interpolate(b, scale_factor=2, **w) for w in ways)], 1)

    def transformer(m, x):
        x = m.patches(x).flatten(2).transpose(1, 2)
        x = x + F.interpolate(m.places, (3, 3), mode="bicubic").flatten(2).transpose(1, 2)
        x = torch.cat([m.token.expand(x.shape[0], -1, -1), x], 1)
        q, k, v = m.qkv(x).reshape(x.shape[0], 10, 3, 2, 4).permute(2, 0, 3, 1, 4)
        mixed = (q @ k.transpose(2, 3) / 2).softmax(-1) @ v
        return (x + mixed.transpose(1, 2).reshape(x.shape))[:, 0]

    def odds(m, x):
        x = m.prelu(F.pixel_shuffle(m.conv((x - m.mean) / 0.25), 2))
        return torch.erf(m.line(x[:, :, 1::2].flatten(2))).log_softmax(1)

    block = tn.Sequential(tn.BatchNorm2d(8), tn.ReLU(), conv(8))
    return {
        "resnet": (resnet, {"conv1": conv(), "layer1": block, "fc": tn.Linear(8, 5)}),
        "alexnet": (alexnet, {"conv": conv(), "fc": tn.Linear(256, 5)}),
        "mobile": (mobile, {"conv": conv(), "depthwise": conv(8, groups=8), "gate": conv(8, 8, 1)}),
        "shufflenet": (shufflenet, {"conv": conv(), "branch": conv(4, 4), "last": conv(8)}),
        "convnext": (
            convnext,
            {"conv": conv(), "norm": tn.LayerNorm(8), "scale": weight(8, 1, 1)}
            | {"up": tn.Linear(8, 16), "down": tn.Linear(16, 8)},
        ),
        "unet": (
            unet,
            {"conv": conv(padding=0), "norm": tn.GroupNorm(2, 8)}
            | {"up": tn.ConvTranspose2d(8, 4, 3, 2, 1, 1, groups=2)},
        ),
        "transformer": (
            transformer,
            {"patches": tn.Conv2d(3, 8, 4, 4), "qkv": tn.Linear(8, 24)}
            | {"token": weight(1, 1, 8), "places": weight(1, 8, 5, 5)},
        ),
        "odds": (
            odds,
            {"conv": conv(), "prelu": tn.PReLU(2), "line": tn.Conv1d(2, 3, 3, 2)}
            | {"mean": torch.rand(3, 1, 1)},
        ),
    }


@pytest.fixture
def exported(torch, onnx, tmp_path):
    """Gives a twin in PyTorch, and its file."""

    def export(name, batch=1, dynamo=False, **options):
        require(not dynamo or find_spec("onnxscript"), "ONNX Script")
        torch.manual_seed(0)
        forward, parts = twins(torch)[name]
        twin = type("Twin", (torch.nn.Module,), {"forward": forward})()
        for key, part in parts.items():
            setattr(twin, key, part)
        for tensor in twin.state_dict().values():
            tensor += torch.rand(tensor.shape) / 10 if tensor.is_floating_point() else 0
        path, x = tmp_path / f"{name}.onnx", torch.rand(batch, 3, 12, 12)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(twin.eval(), (x,), path, dynamo=dynamo, verbose=False, **options)
        return twin, path

    with md.use_backend("reference"):
        yield export


def assert_matches(model, twin, torch, size=12, device="cpu"):
    theirs = torch.randn(3, 3, size, size, requires_grad=True)
    expected = twin(theirs)
    expected.backward(grad := torch.randn(expected.shape))
    ours = md.Tensor(nhwc(theirs.detach().numpy()), requires_grad=True, device=device)
    output = model(ours)
    output.backward(nhwc(grad.numpy()))
    for a, b in (output, expected.detach()), (ours.grad, theirs.grad):
        np.testing.assert_allclose(a.numpy(), nhwc(b.numpy()), atol=1e-4 * float(b.abs().max()))


def census(model):
    """How often it calls each kind of layer, and each function."""
    return Counter(
        type(model[step.options["module"]]).__name__ if step.function == "call" else step.function
        for step in model.program().steps
    )


NAMES = "resnet", "alexnet", "mobile", "shufflenet", "convnext", "unet", "transformer", "odds"
WAYS = {
    "at a batch of 1": {},
    "at a batch of 2": {"batch": 2},
    "at opset 13": {"opset_version": 13},
    "with a free batch": {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", NAMES)
def test_outputs_and_gradients_match_at_another_batch(exported, torch, name, way):
    twin, path = exported(name, **WAYS[way])
    assert_matches(md.load(path), twin, torch)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet", "convnext", "unet", "transformer"])
def test_the_newer_exporter_with_its_weights_in_a_second_file(exported, torch, name):
    twin, path = exported(name, dynamo=True)
    assert_matches(md.load(path), twin, torch)


@pytest.mark.parametrize("name", NAMES)
def test_it_is_saved_and_loaded_like_any_model(exported, torch, tmp_path, name):
    twin, path = exported(name)
    md.save(md.load(path), tmp_path / "m.safetensors")
    assert_matches(md.load(tmp_path / "m.safetensors"), twin, torch)


@pytest.mark.parametrize("name", ["alexnet", "unet", "transformer"])
def test_it_runs_on_the_gpu(exported, torch, cuda, name):
    twin, path = exported(name)
    assert_matches(md.load(path).to("cuda"), twin, torch, device="cuda")


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("alexnet", {"MaxPool2D", "AvgPool2D", "Flatten", "Dense"}),
        ("mobile", {"SiLU", "ReLU6", "HardSigmoid", "HardSwish", "GlobalAvgPool2D"}),
        ("convnext", {"LayerNorm", "Dense", "GELU"}),
        ("unet", {"GroupNorm", "ConvTranspose2D", "Upsample2D"}),
    ],
)
def test_what_is_spelt_out_becomes_layers_and_nothing_is_transposed(exported, name, layers):
    found = census(md.load(exported(name, opset_version=13)[1]))
    assert layers <= found.keys()
    assert not found.keys() & {"transpose", "erf", "sqrt", "Sigmoid", "clip"}


def test_weights_keep_their_names_and_constants_stay_constant(exported):
    for name in "resnet", "convnext", "unet":
        twin, path = exported(name)
        model = md.load(path)
        assert model.named_parameters().keys() == dict(twin.named_parameters()).keys()
        assert not any(module.training for module in model.modules())
    odds = md.load(exported("odds")[1])
    assert sorted(p.size for p in odds.parameters()) == [2, 3, 8, 18, 216]  # without the mean
    sizes = [p.size for p in md.load(exported("transformer")[1]).parameters()]
    assert sizes.count(8) == 2 and 72 in sizes  # a bias and the token; the resized places


def test_a_new_head_is_fine_tuned(exported):
    model = md.load(exported("resnet")[1])
    model.fc = nn.Dense(2)
    labels = np.arange(32) % 2
    x = np.random.default_rng(0).random((32, 12, 12, 3), np.float32)
    x[..., 0] *= labels[:, None, None]
    model.build(x.shape[1:])
    before = model.conv1.weight.numpy()
    optimizer = md.optim.Adam(model.parameters(), lr=0.02)
    md.fit(model, (x, labels), optimizer=optimizer, epochs=15, batch_size=8, verbose=False)
    assert (md.predict(model, x).labels == labels).all()
    assert (model.conv1.weight.numpy() != before).any()


def test_a_free_size_has_to_be_given(exported, torch):
    free = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n", 2: "h", 3: "w"}}}
    twin, path = exported("unet", **free)
    with pytest.raises(ValueError, match=r"\(any, any, 3\), so give their size"):
        md.load(path)
    with pytest.raises(ValueError, match=r"not \(3, 16, 16\)"):
        md.load(path, input_shape=(3, 16, 16))
    model = md.load(path, input_shape=(16, 16, 3))
    assert_matches(model, twin, torch, 16)
    with pytest.raises(md.ShapeError, match="fixed"):
        model(np.zeros((1, 12, 12, 3)))
