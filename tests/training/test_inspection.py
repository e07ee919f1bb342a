import itertools

import numpy as np
import pytest

import minidl as md
from minidl import nn
from minidl.runtime import randomness
from minidl.training import profiling
from tests.training.toys import assert_same, blobs, convnet, weights


def test_summary_of_lenet():
    summary = md.summary(md.models.lenet(40))
    assert [layer[2:] for layer in summary.layers] == [
        ((24, 24, 20), 520, 24 * 24 * 20 * 25),
        ((12, 12, 20), 0, 0),
        ((8, 8, 50), 25_050, 8 * 8 * 50 * 500),
        ((4, 4, 50), 0, 0),
        ((800,), 0, 0),
        ((500,), 400_500, 400_000),
        ((40,), 20_040, 20_000),
    ]
    assert str(summary).splitlines()[-1].split() == ["total", "446,110", "2,308,000"]


def test_summary_of_resnet_agrees_with_the_published_figures():
    model = md.models.resnet18()
    model.backbone.freeze()
    summary = md.summary(model)
    assert sum(layer.parameters for layer in summary.layers) == summary.parameters == 11_689_512
    assert summary.trainable == 513_000
    assert summary.multiply_adds == pytest.approx(1.814e9, rel=0.002)


class Twice(nn.Module):
    def __init__(self):
        self.layer, self.gain = nn.Dense(4), md.Tensor([2.0], requires_grad=True)

    def forward(self, x):
        return self.layer(self.layer(x.reshape(len(x), -1))) * self.gain


def test_summary_counts_a_shared_weight_once_and_its_work_twice():
    with pytest.raises(ValueError, match="input_shape"):
        md.summary(Twice())
    summary = md.summary(Twice(), (2, 2))
    assert [(layer.name, layer.parameters) for layer in summary.layers] == [
        ("layer", 20),
        ("layer", 0),
        ("", 1),
    ]
    assert (summary.parameters, summary.multiply_adds) == (21, 32)


def test_looking_changes_nothing(device):
    model, (x, y) = convnet().to(device), blobs()
    pending = md.cross_entropy(model(x), y)
    model[5].weight.grad = grad = md.Tensor(np.ones((16, 3)), device=device)
    model.eval()
    before, random = weights(model), randomness.get_state()
    md.summary(model)
    result = md.profile(model, (x, y), repeats=1)
    assert [layer.name for layer in result.layers] == list("012345")
    assert "fused" in str(result)
    assert_same(weights(model), before)
    assert randomness.get_state() == random
    assert model[5].weight.grad is grad
    assert model[0].weight.grad is None
    assert not any(module.training for module in model.modules())
    pending.backward()


def test_profile_charges_deferred_work_to_the_layer_that_asked_for_it(monkeypatch):
    """On a clock that only products move."""
    model = nn.Sequential(
        nn.Conv2D(2, 1), nn.Conv2D(4, 3), nn.ReLU(), nn.MaxPool2D(2), nn.Flatten(), nn.Dense(50)
    ).build((6, 6, 1))
    model[0].freeze()
    backend, now = model[0].weight.backend, [0]

    def costing(kernel, cost):
        def timed(*arguments):
            now[0] += cost
            return kernel(*arguments)

        return timed

    for name, cost in ("conv2d", 1e6), ("conv2d_weight_grad", 1e3), ("matmul", 1):
        monkeypatch.setattr(backend, name, costing(getattr(backend, name), cost))
    monkeypatch.setattr(backend, "fuses", True)
    monkeypatch.setattr(profiling, "perf_counter", lambda: now[0])
    result = md.profile(model, blobs(2)[0])
    times = [layer[2:] for layer in result.layers]
    assert list(itertools.chain(*times)) == pytest.approx(
        [1e6, 0, 1e6, 1e3, 0, 0, 0, 0, 0, 0, 1, 2], rel=0.01
    )
    assert result.forward == pytest.approx(2e6, rel=0.01)
