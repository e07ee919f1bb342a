"""The arrays that the tools give, against PyTorch and against sums done by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import minidl as md
from minidl import data, explain, nn, optim
from minidl.data import transforms
from minidl.runtime import randomness
from tests.explain.networks import by_hand, picture, plain

X = picture(12, 14, 3)
CLOSE = {"rtol": 1e-4, "atol": 1e-6}


def in_torch(torch, model):
    """The same network on X: its input, last feature map and logits, with gradients kept."""
    F = torch.nn.functional
    p = {name: torch.tensor(np.array(tensor)) for name, tensor in model.state().items()}
    x = torch.tensor(X).permute(2, 0, 1)[None].requires_grad_()

    def conv(name, x, padding=0):
        return F.conv2d(x, p[f"{name}.weight"].permute(3, 2, 0, 1), p[f"{name}.bias"], 1, padding)

    if isinstance(model, nn.Sequential):
        maps = conv("2", F.max_pool2d(conv("0", x).relu(), 2), 1).tanh()
        scores = maps.permute(0, 2, 3, 1).flatten(1) @ p["5.weight"] + p["5.bias"]
    else:
        pooled = F.max_pool2d(conv("first", x - 0.5).relu(), 2)
        norm = [p[f"norm.{name}"] for name in ("running_mean", "running_var", "weight", "bias")]
        inner = F.batch_norm(conv("twice", pooled, 1), *norm).relu()
        maps = (conv("twice", inner, 1) + pooled).relu()
        scores = maps.mean((2, 3)) @ p["out.weight"] + p["out.bias"]
    maps.retain_grad()
    return x, maps, scores[0]


MODELS = {
    "logits": plain,
    "softmax": lambda: plain(3, "softmax"),
    "sigmoid": lambda: plain(1, "sigmoid"),
    "by hand": by_hand,
    "frozen": lambda: by_hand().freeze(),
}


@pytest.mark.parametrize("kind", MODELS)
def test_saliency_and_grad_cam_match_pytorch(torch, kind):
    model, lit = MODELS[kind](), False
    for target in 0, 1:
        x, maps, scores = in_torch(torch, model)
        (scores[target] if len(scores) > 1 else scores[0] * (2 * target - 1)).backward()
        cam = (maps * maps.grad.mean((2, 3), keepdim=True)).sum(1)[0].relu().detach()
        exact = (maps * maps.grad).sum(1)[0].relu().detach()
        assert_allclose(explain.saliency(model, X, target).values, x.grad[0].abs().amax(0), **CLOSE)
        assert_allclose(explain.grad_cam(model, X, target, by_position=False).values, cam, **CLOSE)
        assert_allclose(explain.grad_cam(model, X, target).values, exact, **CLOSE)
        lit |= bool(cam.any())
    assert lit


def test_activations_and_gradients_match_pytorch(torch, device):
    model = by_hand()
    x, maps, scores = in_torch(torch, model)
    scores.max().backward()
    model.to(device)
    outputs, grads = explain.activations(model, X), explain.gradients(model, X)
    assert list(outputs) == [
        *("subtract", "first", "relu", "max_pool2d", "twice", "norm", "relu#2", "twice#2"),
        *("add", "relu#3", "mean", "out"),
    ]
    assert_allclose(outputs["relu#3"], maps.detach().permute(0, 2, 3, 1), **CLOSE)
    assert_allclose(outputs["add"], outputs["twice#2"] + outputs["max_pool2d"], **CLOSE)
    assert_allclose(grads["relu#3"], maps.grad.permute(0, 2, 3, 1), **CLOSE)
    assert_allclose(grads["input"], x.grad.permute(0, 2, 3, 1), **CLOSE)


def test_resnet18_has_the_summarys_names_and_a_7x7_grad_cam():
    model, x = md.models.resnet18(4), picture(224, 224, 3)
    with md.use_backend("reference"):
        outputs, cam = explain.activations(model, x), explain.grad_cam(model, x)
        by_group = explain.grad_cam(model, x, layer="backbone.7")
    shapes = {name: a.shape[1:] for name, a in outputs.items() if not name.endswith(".add")}
    assert shapes == {layer.name: layer.shape for layer in md.summary(model).layers}
    assert cam.values.shape == (7, 7)
    assert_array_equal(cam, by_group)


def test_each_row_of_a_batch_is_explained_for_its_own_class():
    model, batch = plain(), picture(8, 12, 14, 3) * 20 - 10
    labels = md.predict(model, batch).labels
    assert len(set(labels)) > 1
    for x, label, grad in zip(batch, labels, explain.gradients(model, batch)["input"]):
        assert_allclose(grad, explain.gradients(model, x, label)["input"][0], **CLOSE)


def test_a_backbone_called_under_no_grad_is_still_explained():
    class Guarded(nn.Module):
        def __init__(self, inner):
            self.inner = inner

        def forward(self, x):
            with md.no_grad():
                return self.inner(x)

    model = plain()
    assert_array_equal(explain.saliency(Guarded(model), X), explain.saliency(model, X))


def test_a_file_is_prepared_as_in_training_and_shown_as_it_was(tmp_path):
    model, pixels = plain(), (X * 255).astype(np.uint8)
    model.preprocessing = data.Preprocessing((12, 14), transform=transforms.Normalize(0.4, 0.2))
    model.classes = ["cat", "dog", "emu"]
    Image.fromarray(pixels).save(tmp_path / "x.png")
    result = explain.saliency(model, tmp_path / "x.png", "dog")
    assert_allclose(result.values, explain.saliency(model, (pixels / 255 - 0.4) / 0.2, 1), **CLOSE)
    assert_allclose(result.image, pixels / 255, atol=1e-6)


def test_occlusion_of_a_linear_model_is_each_pixels_contribution():
    model = nn.Sequential(nn.Flatten(), nn.Dense(2, activation="softmax"), input_shape=(5, 7, 2))
    x, w = picture(5, 7, 2), model[1].weight.numpy()[:, 1].reshape(5, 7, 2)
    each = ((x - x.mean((0, 1))) * w).sum(2)
    assert_allclose(explain.occlusion(model, x, 1, size=1).values, each, atol=1e-6)
    squares = explain.occlusion(model, x, 1, size=3, stride=3).values  # the last ones overlap
    assert_allclose(squares[0, 0], each[:3, :3].sum(), atol=1e-6)
    assert_allclose(squares[2, 6], (each[:3, 4:].sum() + each[2:, 4:].sum()) / 2, atol=1e-6)


def test_the_most_exciting_input_follows_the_signs_of_the_filter_even_through_a_dead_relu():
    model = nn.Sequential(nn.Conv2D(2, 3, activation="relu"), input_shape=(3, 3, 1))
    signs = np.sign(picture(3, 3, 1, 2) - 0.5)
    model[0].weight.assign(signs)
    model[0].bias.assign([-100, -100])
    assert_array_equal(explain.excite(model, 0, 1, steps=20).values, signs[..., 1] > 0)


def test_zeros_and_dead_channels_are_counted_over_all_batches():
    model, batch = plain(), picture(5, 12, 14, 3)
    model[0].bias.assign([0, -100, 0, -100])
    found, first = explain.sparsity(model, batch, batch_size=2), model[0](batch).numpy()
    assert found.zeros["0"] == pytest.approx(np.mean(first == 0))
    assert found.dead["0"].tolist() == np.flatnonzero(~first.any((0, 1, 2))).tolist()
    assert {1, 3} <= set(found.dead["0"])
    assert found.zeros["5"] == 0 and not found.dead["5"].size


def test_filters_come_one_by_one():
    model = plain()
    found = explain.filters(model)
    assert list(found) == ["0", "2"]
    assert_array_equal(found["2"][3], model[2].weight.numpy()[..., 3])


def recorded_run(model, x, y):
    norms, optimizer = md.training.GradientNorms(), optim.SGD(model.parameters())
    md.fit(model, (x, y), optimizer=optimizer, epochs=3, batch_size=len(x), callbacks=[norms])
    return norms


def test_gradient_sizes_join_a_layers_weight_and_bias():
    model, x, y = by_hand(), picture(4, 12, 14, 3), np.array([0, 1, 2, 1])
    with md.use_backend("reference"):
        md.cross_entropy(model(x), y).backward()
        first = np.concatenate([p.grad.numpy().ravel() for p in model.first.parameters()])
        sizes = explain.gradient_sizes(recorded_run(model, x, y))
    assert list(sizes) == ["first", "twice", "norm", "out"]
    assert sizes["first"].shape == (3,)
    assert sizes["first"][0] == pytest.approx(np.linalg.norm(first), rel=1e-4)


TOOLS = {
    "activations": lambda model: explain.activations(model, X),
    "gradients": lambda model: explain.gradients(model, X).only("input", "first"),
    "filters": explain.filters,
    "sparsity": lambda model: explain.sparsity(model, X),
    "saliency": lambda model: explain.saliency(model, X),
    "grad_cam": lambda model: explain.grad_cam(model, X),
    "occlusion": lambda model: explain.occlusion(model, X, size=8),
    "excite": lambda model: explain.excite(model, "twice", 0, steps=2),
    "receptive_field": lambda model: explain.receptive_field(model, "twice"),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_looking_changes_nothing_and_gives_a_figure(tool, tmp_path):
    model = by_hand()
    model.out.eval()
    forward = model.forward
    model.forward = lambda x: md.dropout(forward(x), 0.1, training=True)  # draws a random key
    with md.use_backend("reference"):
        model(X[None]).sum().backward()
        pending = model(X[None]).sum()

        def state():
            tensors = {name: (t.numpy(), t.requires_grad) for name, t in model.state().items()}
            grads = [p.grad.numpy() for p in model.parameters()]
            return tensors, grads, [m.training for m in model.modules()], randomness.get_state()

        before, result = state(), TOOLS[tool](model)
        np.testing.assert_equal(state(), before)
        pending.backward()  # a graph made earlier is still good
    result.plot(tmp_path / "figure.png")
    assert np.asarray(Image.open(tmp_path / "figure.png").convert("L")).std() > 5


def test_results_show_in_a_notebook():
    sizes = explain.gradient_sizes(recorded_run(plain(), picture(2, 12, 14, 3), np.array([0, 1])))
    dense = nn.Sequential(nn.Dense(4), nn.ReLU(), input_shape=(3,))
    for result in sizes, explain.activations(dense, np.ones(3)):
        assert result._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: explain.saliency(m, X, 3), "no class 3: there are 3"),
        (lambda m: explain.saliency(m, X, -1), "no class -1"),
        (lambda m: explain.saliency(m, X, "yak"), "no class 'yak'"),
        (lambda m: explain.saliency(m, np.stack([X, X])), "one picture at a time"),
        (lambda m: explain.saliency(m, "photo.png"), "how to prepare a picture"),
        (lambda m: explain.grad_cam(m, X, layer="conv"), "no layer 'conv': choose from '0', '1'"),
        (lambda m: explain.grad_cam(m, X, layer=5), "rows and columns"),
        (lambda m: explain.occlusion(m, X, size=13), "size must be"),
        (lambda m: explain.excite(m, 0, 4), "has 4 channels"),
        (lambda m: explain.receptive_field(m, 1, (5, 0)), "5x6 positions"),
        (lambda m: explain.activations(m, np.zeros((0, 12, 14, 3))), "no inputs"),
        (lambda m: explain.filters(m[3:]), "no convolution"),
        (lambda m: explain.gradient_sizes(md.training.GradientNorms()), "no gradients"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(plain())


def test_an_unbuilt_model_is_not_built_by_looking():
    model = nn.Sequential(nn.Conv2D(2, 3))
    with pytest.raises(RuntimeError, match="build"):
        explain.activations(model, X)
    assert not model[0].built


def test_a_detached_input_has_activations_but_no_gradient():
    class Cut(nn.Module):
        def __init__(self):
            self.inner = plain()

        def forward(self, x):
            return self.inner(x.detach())

    model = Cut()
    assert_array_equal(explain.activations(model, X)["inner.1"], model.inner[:2](X[None]))
    with pytest.raises(ValueError, match="no gradient leads"):
        explain.saliency(model, X)
