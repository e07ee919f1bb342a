"""The four ImageNet networks, against figures recorded from timm 1.1."""

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import minidl as md
from minidl import data, demo, explain, nn
from minidl.data.names import check_spelling
from minidl.explain import stages
from minidl.explain.trace import Trace
from minidl.models import SqueezeExcitation
from minidl.models.blocks import inverted_residual
from tests.arrays import assert_close, normal
from tests.explain.networks import jumbled, picture
from tests.test_models import as_timm_saves, imagenet_weights

# Parameters; multiply-adds by PyTorch's FlopCounterMode; features.
SIZES = {
    "resnet18": (11_689_512, 1_814_073_344, 512),
    "resnet50": (25_557_032, 4_089_184_256, 2048),
    "mobilenet_v2": (3_504_872, 300_774_272, 1280),
    "efficientnet_b0": (5_288_548, 385_814_752, 1280),
}
# For `rings()` through timm's own transform: the likeliest class, and every 200th logit.
LOGITS = {
    "resnet18": (659, [-12.18084, -6.84696, -8.42618, -9.41159, -7.61423]),
    "resnet50": (506, [-9.01954, -13.33633, -12.31122, -7.25285, -8.11169]),
    "mobilenet_v2": (506, [-2.21633, -0.72249, 1.62762, 1.33305, 3.92509]),
    "efficientnet_b0": (506, [-0.78845, 0.35492, -0.37467, 4.63377, 1.25877]),
}


def rings():
    rows, columns = np.indices((301, 419))[..., None]
    waves = np.sin(np.hypot(rows - 120, columns - 230) / [5, 7, 11] + columns / 40)
    return Image.fromarray(np.rint(127.5 + 127.5 * waves).astype(np.uint8))


def slow_but(quick, names=SIZES):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name != quick)) for name in names]


@pytest.mark.parametrize("name", SIZES)
def test_sizes_are_the_published_ones(name):
    model = getattr(md.models, name)()
    summary = md.summary(model)
    features, classes = model.replace_head(5).head.weight.shape
    assert (summary.parameters, summary.multiply_adds, features, classes) == (*SIZES[name], 5)
    assert (model.classes, model.task, model.preprocessing) == (None, None, None)


@pytest.mark.parametrize("name", slow_but("resnet18"))
def test_a_saved_model_gives_timms_logits_for_a_picture(name, tmp_path):
    imagenet_weights(name)
    md.save(getattr(md.models, name)(pretrained=True), tmp_path / "model")
    model, (best, expected) = md.load(tmp_path / "model"), LOGITS[name]
    with md.use_backend("im2col"):
        result = md.predict(model, rings())
    np.testing.assert_allclose(
        result.outputs[0, ::200], expected, atol=1e-4 * np.abs(expected).max()
    )
    assert (model.task, result.names) == ("classification", [md.models.imagenet_classes()[best]])


def test_class_names_are_short_and_distinct():
    names = md.models.imagenet_classes()
    check_spelling(names)
    assert (len(set(names)), max(map(len, names))) == (1000, 30)
    assert [names[n] for n in (0, 134, 985, 999)] == [
        "tench",
        "crane (bird)",
        "daisy",
        "toilet tissue",
    ]


def test_only_imagenets_own_head_has_its_class_names(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIDL_DATA", str(tmp_path))
    save_file(
        as_timm_saves("mobilenet_v2"), path := tmp_path / "mobilenetv2_100.ra_in1k.safetensors"
    )
    build = md.models.mobilenet_v2
    model = build(pretrained=True)
    assert model.classes[1] == "goldfish"
    for other in model.replace_head(1000), build(7, pretrained=True), build(pretrained=path):
        assert (other.classes, other.task, other.preprocessing.crop) == (None, None, 0.875)


def test_a_file_for_another_network_is_refused(tmp_path):
    save_file(arrays := as_timm_saves("mobilenet_v2"), path := tmp_path / "other")
    with pytest.raises(ValueError, match=r"not efficientnet_b0's weights: it has no tensor"):
        md.models.efficientnet_b0(pretrained=path)
    save_file(arrays | {"bn2.bias": np.ones(1)}, path)
    with pytest.raises(ValueError, match=r"'bn2\.bias' has the wrong shape"):
        md.models.mobilenet_v2(pretrained=path)


@pytest.mark.slow
def test_random_weights_learn_within_thirty_steps():
    train, test = (
        demo.fashion(part).subset(slice(n)) for part, n in [("train", 960), ("test", 200)]
    )
    model = md.models.efficientnet_b0(10, input_shape=train.shape)
    assert md.fit(model, train, validation=test).val_accuracy[-1] > 0.3  # chance is 0.1


class Doubled(nn.Module):
    def forward(self, x):
        return md.concatenate([x, x], -1).reshape(len(x), -1)


def test_a_new_head_fits_any_backbone():
    model = md.models.Classifier(Doubled(), nn.Dense(2))
    assert not model.replace_head(3).head.built
    assert model.build((2, 3, 4)).replace_head(5).head.weight.shape == (48, 5)


def gated():
    gate = nn.Sequential(nn.Dense(2, activation="silu"), nn.Dense(4, activation="sigmoid"))
    layers = nn.Conv2D(4, 3), SqueezeExcitation(gate), nn.GlobalAvgPool2D(), nn.Dense(3)
    return jumbled(nn.Sequential(*layers, input_shape=(9, 10, 3)))


def test_squeeze_and_excitation_follows_pytorch(torch, device):
    layer, x = (
        gated()[1].to(device),
        md.Tensor(normal(2, 5, 6, 4), requires_grad=True, device=device),
    )
    (layer(x) ** 2).sum().backward()
    ours = [x, *layer.parameters()]
    t, w1, b1, w2, b2 = theirs = [torch.tensor(v.numpy(), requires_grad=True) for v in ours]
    gate = (torch.nn.functional.silu(t.mean((1, 2)) @ w1 + b1) @ w2 + b2).sigmoid()
    ((t * gate[:, None, None]) ** 2).sum().backward()
    for mine, expected in zip(ours, theirs):
        assert_close(mine.grad.numpy(), expected.grad.numpy(), 1e-4)


def test_a_gate_must_give_a_weight_for_each_channel():
    with pytest.raises(ValueError, match=r"gives \(1, 3\) for images of 4 channels"):
        SqueezeExcitation(nn.Dense(3)).build((5, 5, 4))


@md.use_backend("reference")
def test_squeeze_and_excitation_in_summary_and_explain():
    model, x = gated(), picture(9, 10, 3)
    rows = {row.name: row[1:] for row in md.summary(model).layers}
    assert rows["1"] == ("SqueezeExcitation", (7, 8, 4), 0, 0)
    assert rows["1.gate.0"] == ("Dense", (2,), 10, 8)
    assert [explain.receptive_field(model, n, (2, 2)).size for n in (0, 1)] == [(3, 3), (9, 10)]
    maps = explain.activations(model, x)
    assert_close(maps["1"], maps["0"] * maps["1.gate.1"], 1e-6)
    assert explain.grad_cam(model, x).values.shape == (7, 8)


@md.use_backend("reference")
def test_the_page_follows_a_channel_through_a_depthwise_convolution():
    layers = nn.Conv2D(6, 1), nn.Conv2D(6, 3, groups=6), nn.Conv2D(6, 1, groups=2), nn.Flatten()
    trace = Trace(nn.Sequential(*layers, input_shape=(5, 5, 3)), md.Tensor(picture(1, 5, 5, 3)))
    _, *columns = stages.describe(trace, channels=3)
    assert [column["channelwise"] for column in columns] == [False, True, False]
    assert columns[1]["channels"] == columns[0]["channels"]


def test_an_efficientnet_block_trains_on_a_gpu_as_on_the_cpu(cuda):
    def losses(device):
        md.seed(0)
        options = {"expansion": 2, "size": 5, "stride": 1, "activation": nn.SiLU, "squeeze_to": 2}
        backbone = nn.Sequential(inverted_residual(4, 4, **options), nn.GlobalAvgPool2D())
        model = md.models.Classifier(backbone, nn.Dense(9)).build((6, 6, 4)).to(device)
        samples = data.as_dataset((normal(8, 6, 6, 4), np.arange(8) % 2))
        return md.fit(model.replace_head(2), samples, epochs=6, batch_size=4, capture=True).loss

    with md.use_backend("reference"):
        expected = losses("cpu")
    np.testing.assert_allclose(losses("cuda"), expected, rtol=1e-4)
