"""The layers of networks since ResNet, and plain functions in the place of layers."""

import numpy as np
import pytest

import minidl as md
from minidl import explain, nn
from minidl.nn.built_in import BUILT_IN
from minidl.runtime.purity import is_pure
from tests.arrays import assert_close, leaf, normal
from tests.explain.networks import jumbled
from tests.ops.calls import ACTIVATIONS

X = normal(2, 6, 6, 4)


def every_newer_layer():
    up = nn.ConvTranspose2D(6, (3, 4), stride=2, padding=1, output_padding=(1, 0), groups=2)
    return nn.Sequential(
        nn.Concatenate(up, nn.Upsample2D(2, mode="bilinear"), nn.Upsample2D((2, 2))),
        nn.GroupNorm(7, eps=0.01),
        nn.Conv2D(8, 3, activation=nn.LeakyReLU(0.2)),
        nn.Residual(nn.LayerNorm(eps=0.1), nn.Identity(), activation="gelu"),
        *(nn.SiLU(), nn.GELU(), nn.HardSwish(), nn.ReLU6(), nn.HardSigmoid()),
        nn.Reshape(5, -1, 16),
        nn.GlobalMaxPool2D(),
        nn.Dense(3, activation=md.leaky_relu),
        input_shape=X.shape[1:],
    )


@md.use_backend("reference")
def test_they_are_saved_with_all_their_settings(tmp_path):
    model, path = jumbled(every_newer_layer()), tmp_path / "model.safetensors"
    md.save(model, path)
    loaded = md.load(path)
    assert repr(loaded) == repr(model)
    assert np.array_equal(loaded(X), model(X))


def test_each_public_layer_is_in_a_model_that_a_test_saves():
    released = md.load("tests/saving/version1.safetensors")
    saved = {type(m) for model in (released, every_newer_layer()) for m in model.modules()}
    assert {BUILT_IN[name] for name in nn.__all__ if name in BUILT_IN} <= saved


@pytest.mark.slow
def test_their_gradients(device):
    assert md.gradcheck(jumbled(every_newer_layer()).to(device), leaf(X, device), samples=6)


@md.use_backend("reference")
def test_they_can_be_explained():
    model = every_newer_layer()
    assert explain.grad_cam(model, abs(X[0]), layer="1").values.shape == (12, 12)
    assert explain.activations(model, X)["2"].shape == (2, 10, 10, 8)


def test_multiply_adds_are_those_that_pytorch_counts(torch):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        torch.nn.ConvTranspose2d(4, 6, (3, 4), 2, 1, (1, 0), 2)(torch.zeros(1, 4, 6, 6))
    rows = {row.name: row for row in md.summary(every_newer_layer()).layers}
    assert (rows["0.0"].shape, rows["0.0"].parameters) == ((12, 12, 6), 3 * 4 * 3 * 4 + 6)
    assert 2 * rows["0.0"].multiply_adds == counter.get_total_flops()
    assert [rows[name].multiply_adds for name in ("0.1", "1", "3.main")] == [0, 0, 0]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_between_a_convolution_and_a_max_pool(device, torch, name):
    """Most sums are negative, where SiLU, GELU and hard swish fall before they rise."""
    arrays = normal(2, 9, 9, 3), normal(3, 3, 3, 5) / 4, np.full(5, -2.0)
    ours, theirs = (
        [leaf(a, device) for a in arrays],
        [torch.tensor(a).requires_grad_() for a in arrays],
    )
    y = md.max_pool2d(getattr(md, name)(md.conv2d(*ours)), 2)
    sums = torch.conv2d(theirs[0].permute(0, 3, 1, 2), theirs[1].permute(3, 2, 0, 1), theirs[2])
    activate = getattr(torch.nn.functional, ACTIVATIONS[name])
    expected = torch.max_pool2d(activate(sums), 2)
    swaps = torch.equal(expected, activate(torch.max_pool2d(sums, 2)))
    assert swaps == (name not in ("silu", "gelu", "hard_swish"))
    y.sum().backward(), expected.sum().backward()
    assert_close(y, expected.permute(0, 2, 3, 1).detach())
    for x, twin in zip(ours, theirs):
        assert_close(x.grad, twin.grad, 1e-4)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_after_batch_norm_and_at_its_bends(device, torch, name):
    x = np.tile([-100.0, -6, -3, -1e-3, 0, 1e-3, 3, 6, 100], (1000, 1))
    ours, theirs = leaf(x, device), torch.tensor(x).requires_grad_()
    state = [md.Tensor(np.full(9, value), device=device) for value in (1.0, 0.0, 0.0, 0.75)]
    y = getattr(md, name)(md.batch_norm(ours, *state, training=False, eps=0.25))
    expected = getattr(torch.nn.functional, ACTIVATIONS[name])(theirs)
    y.sum().backward(), expected.sum().backward()
    assert_close(y, expected.detach(), 1e-6)
    assert_close(ours.grad, theirs.grad, 1e-6)


def test_same_padding_multiplies_the_size_by_the_stride():
    layer = nn.ConvTranspose2D(1, (3, 1), stride=(2, 3), padding="same")
    assert layer(X).shape == (2, 12, 18, 1)
    y = leaf(normal(2, 12, 18, 1))
    md.conv2d(y, layer.weight.detach(), stride=(2, 3), padding="same").backward(X)
    assert_close(layer(X), y.grad)


def test_a_transposed_layer_scales_its_weights_by_its_inputs():
    layer = nn.ConvTranspose2D(8, 3, init="he_normal").build((4, 4, 200))
    assert layer.weight.numpy().var() == pytest.approx(2 / (9 * 200), rel=0.05)


def test_nearest_upsampling_picks_the_pixels_that_pytorch_picks(torch):
    for old in range(1, 30):
        x = np.arange(old, dtype=np.float32).reshape(1, old, 1, 1)
        for new in range(1, 100):
            expected = torch.nn.functional.interpolate(torch.tensor(x[..., 0])[None], (new, 1))
            assert (
                md.upsample2d(x, size=(new, 1)).numpy().ravel().tolist()
                == expected.ravel().tolist()
            )


def test_ties_and_flat_inputs_have_pytorchs_gradients(torch):
    calls = (
        lambda f, x: f.maximum(x, x.detach() * 0 + 1),
        lambda f, x: f.minimum(x.detach(), x),
        lambda f, x: x[:2].std() + x.min(),
        lambda f, x: x.clip(1, 2),
    )
    for call in calls:
        ours, theirs = leaf([1.0, 1, 2, 3]), torch.tensor([1.0, 1, 2, 3], requires_grad=True)
        call(md, ours).sum().backward(), call(torch, theirs).sum().backward()
        assert_close(ours.grad, theirs.grad)


def test_a_plain_function_stands_in_for_a_layer(tmp_path):
    def make():
        conv = nn.Conv2D(3, 3, activation=lambda x: x * np.tanh(x))
        return nn.Sequential(conv, lambda x: x.mean((1, 2)), input_shape=X.shape[1:])

    model, path = make(), tmp_path / "model.safetensors"
    sums = md.conv2d(X, model[0].weight).numpy()
    assert_close(model(X), (sums * np.tanh(sums)).mean((1, 2)))
    assert not all(map(is_pure, model[:1][0].modules()))  # its Python must run at every step
    md.save(model, path)
    assert np.array_equal(md.load(path)(X), model(X))
    assert np.array_equal(md.load(path, into=make())(X), model(X))


def test_minidls_own_functions_become_layers():
    model = nn.Sequential(md.flatten, md.leaky_relu, nn.Dense(2, activation=md.silu))
    assert [type(layer) for layer in model] == [nn.Flatten, nn.LeakyReLU, nn.Dense]
    assert model[2].activation == "silu"


def test_a_softmax_along_another_axis_is_not_taken_for_the_last():
    scores = leaf(normal(2, 3, 3))
    labels = np.zeros((2, 3), int)
    with pytest.raises(ValueError, match="along axis 1"):
        md.cross_entropy(md.softmax(scores, 1), labels)
    moved = md.cross_entropy(md.softmax(scores, 1).transpose(0, 2, 1), labels)
    assert_close(moved, md.cross_entropy(scores.transpose(0, 2, 1), labels))
    for change in lambda p: p.clip(1e-7, 1), lambda p: md.where(p > 0.1, p, 0.1):
        with pytest.raises(ValueError, match="logits are lost"):
            md.cross_entropy(change(md.softmax(scores)), labels)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: nn.ConvTranspose2D(2, 3, stride=2, output_padding=2), "less than the stride"),
        (lambda: nn.ConvTranspose2D(2, 1, padding=4)(X), "crops away"),
        (lambda: md.conv_transpose2d(X, normal(3, 3, 4, 2)), r"out / groups, in\)"),
        (lambda: md.upsample2d(X), "a scale or a size"),
        (lambda: md.upsample2d(X, 10**5), "too large"),
        (lambda: nn.Upsample2D(2, mode="bicubic"), "bicubic"),
        (lambda: nn.GroupNorm(3)(X), "4 channels do not divide into 3"),
        (lambda: nn.Reshape(5, -1)(X), r"\(6, 6, 4\) into \(5, -1\)"),
        (lambda: nn.Concatenate(nn.Identity(), nn.MaxPool2D(2))(X), "cannot join"),
        (lambda: nn.Dense(2, activation=nn.ReLU), "expected a layer"),
        (lambda: md.leaky_relu(X, leaf(0.1)), "slope must be a number"),
        (lambda: md.split(X, 4, axis=1), "equal parts"),
        (lambda: md.pad(X, 1, mode="edge", value=1), "no `value`"),
        (lambda: leaf(X).squeeze(0), "not 1"),
        (lambda: md.models.unet(input_shape=(30, 32, 1)), "divide by 4"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()
