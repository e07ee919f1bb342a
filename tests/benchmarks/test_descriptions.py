"""The benchmark's networks are the tutorials', and its generator is fixed and broad."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest

import minidl as md
from benchmarks import breadth, newer_networks
from benchmarks.contenders import with_minidl
from benchmarks.networks import (
    NETWORKS,
    SMALL_CNN,
    Bypass,
    Conv,
    Gate,
    Pool,
    Upsample,
    fresh_weights,
    output_shape,
    walk,
)
from benchmarks.tasks import Settings, Task

PUBLISHED = {
    "horses": 40_165_409,
    "cards": 510_964,
    "flowers": 46_070_373,
    "resnet18": 11_179_077,
    "faces": 446_110,
    "fashion": 1_579,
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_parameter_counts_are_the_tutorials(name):
    assert sum(weight.size for weight in fresh_weights(NETWORKS[name])) == PUBLISHED[name]


def test_the_peers_train_the_network_that_the_command_builds():
    ours = md.models.small_cnn(5, input_shape=SMALL_CNN.input_shape).parameters()
    assert [weight.shape for weight in fresh_weights(SMALL_CNN)] == [p.shape for p in ours]


@pytest.mark.parametrize("name", newer_networks.IMAGENET)
def test_the_imagenet_networks_are_the_ones_that_users_get(name):
    network = replace(newer_networks.IMAGENET[name], input_shape=(32, 32, 3))
    task = Task("infer", network, newer_networks.stable_weights(network))
    ready_made = getattr(md.models, name)(input_shape=network.input_shape)
    models = [with_minidl.build(task, Settings(1), model) for model in (None, ready_made)]
    ours, theirs = ([type(m) for m in model.modules() if not m.child_names()] for model in models)
    assert ours == theirs
    x = np.random.default_rng(0).random((2, *network.input_shape), np.float32)
    ours, theirs = (md.predict(model, x).outputs for model in models)
    np.testing.assert_array_equal(ours, theirs)
    assert np.linalg.norm(ours[0] - ours[1]) > 3e-3 * np.linalg.norm(ours[0])  # the check sees x


def draws(seed):
    return [draw(seed) for draw in (breadth.networks, breadth.layers, breadth.expressions)]


def test_a_seed_keeps_its_rows():
    """Published results name a seed. A generator that drifts would change what they mean."""
    assert hashlib.sha256(repr(draws(0)).encode()).hexdigest()[:16] == "e078ad7979b07fbb"
    assert draws(1) != draws(0)
    newer = repr(newer_networks.drawn(0))
    assert hashlib.sha256(newer.encode()).hexdigest()[:16] == "de28ad66d19279f4"
    assert repr(newer_networks.drawn(1)) != newer


def test_drawn_networks_are_classifiers_that_cover_every_option():
    drawn = [pair for seed in range(4) for pair in breadth.networks(seed)]
    assert {output_shape(net.layers, net.input_shape) for net, _ in drawn} == {(breadth.CLASSES,)}
    assert {1, 256} <= {batch for _, batch in drawn}
    layers = [pair for net, _ in drawn for pair in walk(net.layers, net.input_shape)]
    convs = [(layer, shape[-1]) for layer, shape in layers if isinstance(layer, Conv)]
    assert {conv.size for conv, _ in convs} == set(range(1, 8))
    assert any(conv.stride > 1 for conv, _ in convs)
    assert any(conv.dilation > 1 for conv, _ in convs)
    assert any(1 < conv.groups < channels for conv, channels in convs)
    assert any(1 < conv.groups == channels for conv, channels in convs)
    assert any(conv.filters % 2 for conv, _ in convs)
    assert any(isinstance(layer, Pool) and layer.stride < layer.size for layer, _ in layers)
    assert any(layer == "batch_norm" for layer, _ in layers)


def test_drawn_newer_networks_cover_every_option():
    drawn = [net for seed in range(4) for net, _ in newer_networks.drawn(seed)]
    assert {output_shape(net.layers, net.input_shape) for net in drawn} == {(breadth.CLASSES,)}
    assert {Bypass, Gate, Upsample} <= {type(layer) for net in drawn for layer in net.layers}
    layers = [pair for net in drawn for pair in walk(net.layers, net.input_shape)]
    assert {*newer_networks.ACTIVATIONS, "layer_norm"} <= {layer for layer, _ in layers}
    convs = [(layer, shape[-1]) for layer, shape in layers if isinstance(layer, Conv)]
    depthwise = {(conv.size, conv.stride) for conv, channels in convs if conv.groups == channels}
    assert depthwise == {(size, stride) for size in (3, 5, 7) for stride in (1, 2)}
    grouped = [(conv.groups, n // conv.groups) for conv, n in convs if 1 < conv.groups < n]
    assert [(min(counts), max(counts)) for counts in zip(*grouped)] == [(4, 16), (4, 16)]
    assert any(conv.filters % 2 for conv, _ in convs)
