"""Capture in fit, evaluate and predict."""

import functools
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

import minidl as md
from minidl import nn, optim
from minidl.accel.capturing.recording import Recording
from minidl.core import hooks
from tests.arrays import normal
from tests.capture.steps import images, network

pytestmark = pytest.mark.accel


PAIR = normal(22, 5, 5, 2), np.arange(22) % 3


def fitted(model, **options):
    history = md.fit(model, PAIR, validation=PAIR, epochs=3, batch_size=6, **options)
    tensors = [tensor.numpy() for tensor in model.state().values()]
    return [history.loss, history.accuracy, history.val_loss, *tensors]


def test_fit_replays_by_default_with_the_same_result(either, replays):
    options = {"schedule": lambda epoch: 0.1 / (1 + epoch), "patience": 5}
    plain = fitted(network(nn.Softmax()), capture=False, **options)
    assert not replays
    for ours, theirs in zip(fitted(network(nn.Softmax()), **options), plain, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert len(replays) == (
        7 if either == "cpu" else 9
    )  # of 12 steps. The CPU runs what it records


@pytest.mark.parametrize("through_fit", [False, True])
def test_a_dropped_graph_gives_its_memory_back(on_gpu, replays, through_fit):
    model, used = network(), []
    for _ in range(3):
        if through_fit:
            md.fit(model, PAIR, validation=PAIR, batch_size=4)
        else:
            with model.evaluating():
                list(map(md.capture(model), map(images, range(3))))
        gc.collect()
        used.append(on_gpu.xp.get_default_memory_pool().used_bytes())
    assert len(replays) >= 3
    assert used[0] >= used[1] >= used[2]


def test_a_live_graph_keeps_its_memory(on_gpu):
    pool, forward = on_gpu.xp.get_default_memory_pool, md.capture(lambda x: x * 2 + 1)
    gc.collect()
    before = pool().used_bytes()
    for number in range(3):
        forward(images(number))
    gc.collect()
    assert pool().used_bytes() >= before + images(0).size * 4


class Noise(nn.Module):
    def forward(self, x):
        return x + np.random.default_rng().random()


def with_a_function():
    layer = nn.Dense(3)
    layer.activation = lambda x: x * 2
    return layer


def patched():
    layer = nn.ReLU()
    layer.forward = functools.partial(lambda x, by: x * by, by=2)
    return layer


@pytest.mark.parametrize(
    ("last", "options"),
    [
        (Noise, {}),
        (patched, {}),
        (with_a_function, {}),
        (type("ReLU", (nn.ReLU,), {"__module__": nn.ReLU.__module__}), {}),
        (nn.ReLU, {"loss": functools.wraps(md.cross_entropy)(lambda z, y: md.cross_entropy(z, y))}),
        (nn.ReLU, {"callbacks": [md.training.GradientNorms()]}),
    ],
)
def test_fit_does_not_skip_a_users_code_unasked(either, replays, last, options):
    fitted(network(last()), **options)
    assert not replays


def clip(run):
    class Clip(md.training.Callback):
        def after_backward(self, run):
            run.model[0].weight.grad = run.model[0].weight.grad * 0

    run.callbacks.append(Clip())


@pytest.mark.parametrize(
    "change",
    [
        clip,
        lambda run: run.optimizer.params.pop(),
        lambda run: setattr(run, "optimizer", optim.SGD(run.model.parameters())),
        lambda run: run.model.__setitem__(2, patched()),
    ],
)
def test_fit_follows_what_a_callback_changes(either, change):
    plain, ours = (fitted(network(), capture=c, callbacks=[change]) for c in (False, None))
    for a, b in zip(ours, plain, strict=True):
        np.testing.assert_array_equal(a, b)


def test_threads_can_share_a_model(either):
    model, interval = network(), sys.getswitchinterval()
    expected = md.predict(model, PAIR[0], batch_size=2).outputs
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda _: md.predict(model, PAIR[0], batch_size=2), range(40)))
    finally:
        sys.setswitchinterval(interval)
    for result in results:
        np.testing.assert_array_equal(result.outputs, expected)


def test_fit_can_be_told_to_capture(either, replays):
    fitted(network(patched()), capture=True)
    assert replays
    refused = pytest.raises(md.CaptureError, match="reads a value")
    with nullcontext() if either == "cpu" else refused:
        fitted(network(), capture=True, loss=lambda z, y: md.cross_entropy(z, y) * bool(z.sum()))
    with pytest.raises(ValueError, match="after_backward"):
        fitted(network(), capture=True, callbacks=[md.training.GradientNorms()])


def test_evaluate_and_predict_replay_many_batches(either, replays):
    model = network(nn.Softmax())
    whole, pieces = (md.evaluate(model, PAIR, batch_size=size) for size in (22, 3))
    each = 5 if either == "cpu" else 6
    assert len(replays) == each and pieces.loss == pytest.approx(whole.loss, rel=1e-6)
    whole, pieces = (md.predict(model, PAIR[0], batch_size=size) for size in (22, 3))
    np.testing.assert_allclose(pieces.probabilities, whole.probabilities, atol=1e-6)
    assert len(replays) == 2 * each


def test_fit_frees_its_graphs_when_it_returns(either, monkeypatch):
    alive, seen, replay = weakref.WeakSet(), [], Recording.replay
    monkeypatch.setattr(
        Recording, "replay", lambda r, given: alive.add(r.graph) or replay(r, given)
    )
    gc.disable()
    try:
        fitted(network(), callbacks=[lambda run: seen.append(len(alive))])
        assert any(seen) and not alive
    finally:
        gc.enable()


class Gated(nn.Module):
    def __init__(self):
        self.conv, self.norm, self.head = nn.Conv2D(4, 3), nn.GroupNorm(2), nn.Dense(3)

    def forward(self, x):
        x = self.norm(self.conv(x))
        x = x * md.sigmoid(x.mean((1, 2), keepdims=True))
        return self.head(md.pad(x, 0).transpose(0, 3, 1, 2).mean((2, 3)))


def traced():
    return md.trace(Gated().build((5, 5, 2)), PAIR[0][:2])


def pretrained():
    layers = md.models.Normalize([0.5] * 2, [0.2] * 2), nn.Conv2D(4, 3), nn.LayerNorm()
    return nn.Sequential(*layers, nn.GlobalAvgPool2D(), nn.Dense(3), input_shape=(5, 5, 2))


def softmax_then_flatten():
    return nn.Sequential(nn.Conv2D(3, 5), nn.Softmax(), nn.Flatten(), input_shape=(5, 5, 2))


def assert_replayed_with_the_same_result(replays, make, pair, optimizer=optim.Adam, **options):
    outcomes = []
    for enabled in False, True:
        md.seed(0)
        model, counts = make(), [0]
        options["optimizer"] = optimizer(model.parameters())
        with hooks.attached(lambda run, *call: run(*call)) if not enabled else nullcontext():
            history = md.fit(model, pair, batch_size=2, **options)
            counts.append(len(replays))
            loss = md.evaluate(model, pair, batch_size=2, loss=options.get("loss")).loss
            counts.append(len(replays))
            outputs = md.predict(model, pair[0], batch_size=2).outputs
            counts.append(len(replays))
        assert (np.diff(counts) > 0).tolist() == [enabled] * 3
        outcomes.append([history.loss, loss, outputs, *model.state().values()])
    for plain, ours in zip(*outcomes, strict=True):
        np.testing.assert_array_equal(ours, plain)


PIXELS = np.random.default_rng(0).random((12, 5, 5, 2)), np.arange(12) % 3


@pytest.mark.parametrize("make", [traced, pretrained, softmax_then_flatten])
def test_other_kinds_of_model_replay_on_the_cpu(replays, make):
    assert_replayed_with_the_same_result(replays, make, PIXELS, clip_norm=0.1)


def test_an_imported_model_replays_on_the_cpu(replays, onnx, tmp_path):
    md.export(Gated().build((5, 5, 2)), path := tmp_path / "model.onnx")
    assert_replayed_with_the_same_result(replays, lambda: md.load(path), PIXELS)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Rprop"])
def test_each_optimizer_replays_on_the_cpu(replays, name):
    assert_replayed_with_the_same_result(replays, network, PIXELS, getattr(optim, name))


ROWS = np.eye(3)[PIXELS[1]]
WEIGHTED = {"weight": [1, 2, 4], "label_smoothing": 0.1}


@pytest.mark.parametrize(
    ("last", "labels", "loss", "options"),
    [
        (nn.Softmax, PIXELS[1], md.cross_entropy, WEIGHTED | {"ignore_index": 2}),
        (nn.Identity, ROWS, md.cross_entropy, WEIGHTED),
        (nn.Sigmoid, ROWS, md.binary_cross_entropy, {"pos_weight": md.Tensor([1.0, 2, 3])}),
        (nn.Identity, ROWS * 9, md.binary_cross_entropy, {"ignore_index": 9, "reduction": "sum"}),
        (nn.Sigmoid, PIXELS[1], None, {}),
        (nn.Identity, normal(12, 3), md.mae, {}),
    ],
)
def test_each_loss_replays_on_the_cpu(replays, last, labels, loss, options):
    loss, pair = loss and functools.partial(loss, **options), (PIXELS[0], labels)
    assert_replayed_with_the_same_result(replays, lambda: network(last()), pair, loss=loss)


def test_a_replay_still_checks_the_range_of_bare_pixels(replays):
    model = pretrained()
    md.predict(model, PIXELS[0], batch_size=2)
    with pytest.raises(ValueError, match=r"takes pixels in 0\.\.1"):
        md.predict(model, PIXELS[0][:2] - 3, batch_size=2)
    assert len(replays) == 5


@pytest.mark.slow  # for the kernels that they compile
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2", "efficientnet_b0", "unet"])
def test_ready_made_models_replay_on_the_cpu(replays, name):
    x = np.random.default_rng(0).random((12, 32, 32, 3))
    y = (x[..., 0] > 0.5).astype(int) if name == "unet" else PIXELS[1]
    make = functools.partial(getattr(md.models, name), 3, input_shape=x.shape[1:])
    assert_replayed_with_the_same_result(replays, make, (x, y))
