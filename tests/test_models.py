import numpy as np
import pytest
from safetensors.numpy import save_file

import minidl as md
from minidl import data, nn, optim
from minidl.data import transforms
from minidl.data.transforms import IMAGENET_MEAN, IMAGENET_STD
from minidl.models.pretrained import WEIGHTS
from minidl.models.timm_files import named_tensors
from tests.conftest import require


def count(model):
    return sum(parameter.size for parameter in model.parameters())


def imagenet_weights(name="resnet18"):
    try:
        return WEIGHTS[name].download()
    except OSError as error:
        require(False, f"ImageNet weights: {error}")


def as_timm_saves(name, classes=1000):
    """Random weights, by timm's names and in PyTorch's layout."""
    tensors = named_tensors(getattr(md.models, name)(classes), WEIGHTS[name].naming)
    return {
        key: np.transpose(tensor.numpy(), (3, 2, 0, 1) if tensor.ndim == 4 else None).copy()
        for key, tensor in tensors.items()
    }


@pytest.fixture(scope="module")
def weights():
    return imagenet_weights()


@pytest.fixture
def flowers(data_dir):
    return data_dir / "flowers" / "flower_photos"


def pytorch_resnet18(torch, w, x):
    """The network as its paper gives it, reading the published file by name."""
    f = torch.nn.functional

    def conv_norm(x, conv, norm, stride):
        kernel = w[f"{conv}.weight"]
        state = (w[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return f.batch_norm(f.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2), *state)

    x = f.max_pool2d(conv_norm(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for name in (f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)):
        shrinks = f"{name}.downsample.0.weight" in w
        y = conv_norm(x, f"{name}.conv1", f"{name}.bn1", 2 if shrinks else 1).relu()
        if shrinks:
            x = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", 2)
        x = (x + conv_norm(y, f"{name}.conv2", f"{name}.bn2", 1)).relu()
    return f.linear(x.mean((2, 3)), w["fc.weight"], w["fc.bias"])


def test_parameter_counts_are_the_published_ones():
    assert count(md.models.lenet()) == 431_080
    assert count(md.models.lenet(40)) == 446_110
    model = md.models.resnet18()
    assert count(model) == 11_689_512
    assert count(model.replace_head(5)) == 11_179_077


@pytest.mark.parametrize("shape", [(1, 9, 1), (3, 3, 4), (8, 8, 1), (32, 32, 3), (70, 100, 3)])
def test_small_cnn_takes_images_of_any_size(shape):
    model = md.models.small_cnn(7, input_shape=shape)
    with md.use_backend("reference"):
        assert model(np.zeros((2, *shape))).shape == (2, 7)
    assert count(model) < 1_000_000


def test_pretrained_resnet18_gives_pytorchs_logits(torch, weights, flowers, tmp_path):
    from safetensors.torch import load_file

    md.save(md.models.resnet18(pretrained=True), tmp_path / "resnet.safetensors")
    model = md.load(tmp_path / "resnet.safetensors")
    photo = model.preprocessing(data.image_files(flowers / "daisy")[0])[None]
    ready = torch.tensor((photo - IMAGENET_MEAN) / IMAGENET_STD).float().permute(0, 3, 1, 2)
    expected = pytorch_resnet18(torch, load_file(weights), ready).numpy()
    assert np.abs(model(photo).numpy() - expected).max() < 1e-4 * np.abs(expected).max()
    assert expected.argmax() == 985  # ImageNet's daisy


@pytest.mark.parametrize("normalize", [(IMAGENET_MEAN, IMAGENET_STD), (0.5, 0.5)])
def test_a_pretrained_model_normalises_once(weights, flowers, tmp_path, normalize):
    plain, normalized = (
        data.image_folder(flowers, 32, transform=step).subset([0, 200])
        for step in (None, transforms.Normalize(*normalize))
    )
    model = md.models.resnet18(5, pretrained=True).eval()
    expected = model(plain.arrays()[0]).numpy()

    def check(network, x):
        np.testing.assert_allclose(network(x), expected, atol=1e-3)

    check(model, next(iter(data.batches(normalized, 2)))[0])  # a hand-written loop
    with pytest.raises(ValueError, match=r"pixels in 0\.\.1.*set_preprocessing"):
        model(normalized.arrays()[0])  # nothing says how these were made
    md.save(nn.Sequential(model.backbone, model.head), tmp_path / "model", like=normalized)
    check(md.load(tmp_path / "model"), normalized.arrays()[0])
    model.preprocessing = normalized.preprocessing
    check(model, normalized.arrays()[0])
    check(model, next(iter(data.batches(plain, 2)))[0])


def test_fit_learns_the_same_with_and_without_a_normalising_transform(weights, flowers):
    answers = []
    for step in None, transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD):
        photos = data.image_folder(flowers, 32, transform=step).subset([0, 200])
        md.seed(0)
        backbone = md.models.resnet18(pretrained=True).backbone.freeze()
        model = nn.Sequential(backbone, nn.Dense(5), input_shape=photos.shape)
        md.fit(model, photos, optimizer=optim.SGD(model.parameters()))
        answers += [md.predict(model, x).outputs for x in (photos.paths, photos.arrays()[0])]
    np.testing.assert_allclose(answers[1:], answers[:1] * 3, atol=1e-3)


def test_a_pretrained_model_takes_grey_images(weights):
    model = md.models.resnet18(2, pretrained=True, input_shape=(32, 32, 1)).eval()
    grey = np.random.default_rng(0).random((1, *model.preprocessing.shape))
    np.testing.assert_allclose(model(grey), model(grey.repeat(3, axis=3)), atol=1e-5)
    with pytest.raises(ValueError, match="expected 3 channels"):
        model(grey.repeat(4, axis=3))


def test_a_frozen_backbone_stays_as_it_is_while_a_new_head_learns():
    model = md.models.resnet18(input_shape=(32, 32, 3))
    model.classes = ["old"]
    model.replace_head(2).backbone.freeze()
    before = {name: tensor.numpy() for name, tensor in model.state().items()}
    x = np.random.default_rng(0).random((2, 32, 32, 3))
    assert not model.backbone(x).requires_grad  # so backward has nothing to do there
    md.cross_entropy(model(x), [1, 1]).backward()
    optim.SGD(model.parameters(), 0.1).step()
    changed = [name for name, t in model.state().items() if not np.array_equal(t, before[name])]
    assert (changed, model.classes) == (["head.weight", "head.bias"], None)


def test_a_wrong_local_copy_of_the_weights_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIDL_DATA", str(tmp_path))
    save_file({"conv1.weight": np.ones(3)}, tmp_path / "resnet18.a1_in1k.safetensors")
    with pytest.raises(ValueError, match=r"a1_in1k\.safetensors is not resnet18's weights"):
        md.models.resnet18(pretrained=True)


def test_a_batch_keeps_its_preprocessing_when_it_is_moved():
    made = data.Preprocessing(4, transform=transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD))
    pictures = data.as_dataset((np.full((1, 4, 4, 3), -2.0), [0]), preprocessing=made)
    ((x, _),) = data.batches(pictures, 1)
    normalized = md.models.Normalize(IMAGENET_MEAN, IMAGENET_STD)(x.to(dtype="float64"))
    np.testing.assert_allclose(normalized, -2, rtol=1e-6)
