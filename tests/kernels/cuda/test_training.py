"""Whole networks on the "cuda" device."""

import importlib
import sys
from dataclasses import replace

import numpy as np
import pytest

import minidl as md
from benchmarks.contenders.with_minidl import build, module, trainer
from benchmarks.networks import NETWORKS, Conv, Dense, Residual, fresh_weights, output_shape
from benchmarks.tasks import Settings, Task
from minidl import nn
from minidl.data import resident
from minidl.runtime.devices import DEVICES
from minidl.training import loop
from minidl_kernels.cuda import connect
from minidl_kernels.cuda.backend import CudaBackend
from minidl_kernels.cuda.runtime import uploads
from tests.arrays import assert_close, normal

SIDES = {"horses": 24, "cards": 52, "flowers": 20, "resnet18": 40, "faces": 16}


def narrowed(layers):
    def narrow(layer):
        match layer:
            case Conv(filters):
                return replace(layer, filters=max(3, filters // 16))
            case Dense(units) if units > 40:
                return Dense(units // 16)
            case Residual(main, shortcut):
                return Residual(narrowed(main), narrowed(shortcut))
        return layer

    return tuple(map(narrow, layers))


def reduced(name):
    """A tutorial's network with smaller images and fewer filters, and one batch for it."""
    network = NETWORKS[name]
    shape = (SIDES[name],) * 2 + network.input_shape[2:] if name in SIDES else network.input_shape
    (outputs,) = output_shape(network.layers, network.input_shape)
    labels = np.arange(4) % max(outputs, 2)
    labels = np.eye(outputs)[labels] if network.loss == "squared_error" else labels
    network = replace(network, input_shape=shape, layers=narrowed(network.layers))
    return network, normal(4, *shape), labels


def training_step(name, device):
    md.seed(0)
    network, x, labels = reduced(name)
    model = nn.Sequential(*map(module, network.layers), input_shape=network.input_shape).to(device)
    step = trainer(model, network)
    return model, lambda: step(x, labels)


@pytest.fixture
def waits(emulated):
    """Why the host has waited for the emulated GPU, each time."""
    return importlib.import_module("tests.kernels.cuda.device_array").waits


@pytest.mark.parametrize("name", NETWORKS)
def test_a_step_agrees_with_the_reference_and_repeats_exactly(cuda, name):
    def outcome(device):
        model, step = training_step(name, device)
        loss = step()
        grads = [weight.grad for weight in model.parameters()]
        return [np.asarray(x) for x in (loss, *grads, *model.state().values(), step())]

    with md.use_backend("reference"):
        expected = outcome("cpu")
    for ours, again, theirs in zip(outcome("cuda"), outcome("cuda"), expected, strict=True):
        assert_close(ours, theirs, 2e-4)
        assert (ours == again).all()


@pytest.mark.parametrize("name", NETWORKS)
def test_captured_training_follows_pytorch(cuda, torch, name):
    """In float64, because training multiplies a rounding error step after step."""
    from benchmarks.contenders import with_torch

    network, x, labels = reduced(name)
    task = Task("train", network.without_dropout(), fresh_weights(network))
    model = build(task, Settings(1, "cuda")).to(dtype="float64")
    peer = with_torch.build(task, settings := Settings(1)).double()
    ours = md.capture(trainer(model, network))
    theirs = with_torch.trainer(peer, task, with_torch.optimizer_for(peer, task, settings))
    batch = [with_torch.tensor(a, settings) for a in (x, labels)]
    x = md.Tensor(x, dtype="float64", device="cuda")
    labels = md.Tensor(labels, dtype="float64", device="cuda") if labels.ndim > 1 else labels
    for _ in range(8):
        assert ours(x, labels).item() == pytest.approx(theirs(*batch).item(), rel=1e-9)
    for weight, expected in zip(model.parameters(), peer.parameters(), strict=True):
        assert_close(weight, with_torch.as_ours(expected).numpy(), 1e-9)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_step_never_waits_for_the_gpu(waits, name):
    _, step = training_step(name, "cuda")
    before = len(waits)
    loss = step()
    assert waits[before:] == []
    loss.item()
    assert waits[before:] == ["get"]


def classifier():
    md.seed(0)
    layers = nn.Conv2D(3, 3), nn.BatchNorm(), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2), nn.Dense(3)
    return nn.Sequential(*layers, nn.Softmax(), input_shape=(5, 5, 2))


PAIR = normal(24, 5, 5, 2), np.arange(24) % 3


def test_fit_waits_only_to_read_its_metrics(waits, monkeypatch):
    monkeypatch.setattr(loop, "READ_EVERY", 1e9)
    monkeypatch.setattr(uploads, "OWN_STREAM_BYTES", 100)
    counts = []

    class Count(md.training.Callback):
        def after_step(self, run):
            counts.append(len(waits))

    md.fit(classifier().to("cuda"), PAIR, batch_size=4, callbacks=[Count()])
    assert np.diff(counts).tolist() == [2, 0, 0, 0, 0]  # the first step's loss and classes


def test_fit_evaluate_and_predict_agree_with_the_cpu(cuda):
    def outcome(device):
        model = classifier().to(device)
        sgd = md.optim.SGD(model.parameters(), momentum=0.9)
        history = md.fit(model, PAIR, optimizer=sgd, validation=PAIR, epochs=2, batch_size=10)
        table, predicted = md.evaluate(model, PAIR).confusion, md.predict(model, PAIR[0])
        return history.loss, history.val_loss, table, predicted.probabilities

    with md.use_backend("reference"):
        expected = outcome("cpu")
    for ours, theirs in zip(outcome("cuda"), expected):
        assert_close(ours, theirs, 1e-4)


def test_a_file_from_either_device_loads_on_the_other(cuda, tmp_path):
    trained, path = classifier().to("cuda"), tmp_path / "model.safetensors"
    md.fit(trained, PAIR)
    md.save(trained, path)
    with md.use_backend("reference"):
        on_cpu = md.load(path)
        expected = on_cpu(PAIR[0])
    md.save(on_cpu, path)
    on_gpu = md.load(path, into=classifier().to("cuda"))
    assert expected.device == "cpu" and on_gpu(PAIR[0]).device == "cuda"
    assert_close(trained.eval()(PAIR[0]), expected)
    assert_close(on_gpu(PAIR[0]), expected)


def test_copies_and_changes_of_type_stay_on_the_device(waits):
    x, before = md.Tensor([1, 2], requires_grad=True, device="cuda"), len(waits)
    x.to(dtype="float64")[np.array([True, False])].sum().backward()
    x.assign(md.Tensor(x.grad) * 3)
    assert waits[before:] == []
    assert_close(x, [3, 0])


def test_large_uploads_are_copies_as_of_the_call(cuda):
    values, tensors = np.zeros((2, uploads.OWN_STREAM_BYTES // 4)), []
    for number in range(4):
        values[...] = number
        tensors.append(md.Tensor(values.T, device="cuda"))
    for number, tensor in enumerate(tensors):
        assert (tensor.numpy() == number).all()


def test_uploads_keep_their_memory_until_done_but_run_only_so_far_ahead(
    emulated, waits, monkeypatch
):
    monkeypatch.setattr(uploads, "MAX_IN_FLIGHT_BYTES", 3 * uploads.OWN_STREAM_BYTES)
    backend, before, held = CudaBackend(emulated.xp), len(waits), []
    for _ in range(5):
        backend.upload(np.zeros(uploads.OWN_STREAM_BYTES // 4), "float32")
        held.append(len(backend.uploader.transfers))
    assert held == [1, 2, 3, 3, 3] and waits[before:] == ["event"] * 2


def test_it_describes_and_times_itself(cuda):
    calls = []
    assert cuda.seconds(lambda: calls.append(cuda.full((9,), 0, "float32"))) > 0
    assert len(calls) == 1 and cuda.describe()["gpu"].endswith("GiB")


def test_tensors_on_two_devices(cuda):
    with pytest.raises(ValueError, match="tensors on cpu and cuda"):
        classifier().to("cuda")(md.Tensor(PAIR[0]))


def test_a_bad_label(cuda):
    with pytest.raises(ValueError, match="label 3 is not one of the 3 classes"):
        md.cross_entropy(md.Tensor(normal(2, 3), device="cuda"), [0, 3])


def test_out_of_memory(cuda):
    column = md.Tensor(np.ones((2**20, 1)), device="cuda")
    with pytest.raises(MemoryError, match=r"GPU has no room .* smaller batch"):
        column @ column.T
    assert column.sum().item() == 2**20


def test_without_cupy_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(OSError, match=r"minidl\[cuda13\]"):
        connect()


def test_without_a_driver_nothing_falls_back(emulated, monkeypatch):
    runtime = importlib.import_module("cupy").cuda.runtime

    def no_driver():
        raise runtime.CUDARuntimeError(35)

    monkeypatch.setattr(runtime, "getDeviceCount", no_driver)
    with pytest.raises(OSError, match=r"NVIDIA GPU and its driver .*InsufficientDriver"):
        connect()


def test_a_dataset_that_can_still_change_is_sent_batch_by_batch(cuda):
    buffer = np.zeros((9, 2), np.float32)
    dataset = md.data.ArrayDataset(buffer[:4], range(4))
    for value in 1, 2:
        buffer[...] = value
        assert (next(iter(md.data.batches(dataset, 4, device="cuda")))[0].numpy() == value).all()


@pytest.mark.parametrize("share", [resident.MAX_MEMORY_FRACTION, 0], ids=["room", "no room"])
def test_an_array_dataset_stays_on_the_gpu_while_it_lives(cuda, monkeypatch, share):
    monkeypatch.setattr(resident, "MAX_MEMORY_FRACTION", share)
    monkeypatch.setattr(resident, "CHUNK_BYTES", 1000)
    dataset = md.data.as_dataset(PAIR)
    key = id(dataset.x), "cuda"
    for shuffle in False, True:
        passes = (md.data.batches(dataset, 5, shuffle=shuffle, seed=1, device=d) for d in DEVICES)
        for (x, y), (ours, labels) in zip(*passes, strict=True):
            assert ours.device == "cuda" and (ours.numpy() == x.numpy()).all()
            assert labels.device == "cpu" and (labels.numpy() == y.numpy()).all()
    assert (key in resident._copies) == bool(share)
    del dataset, x
    assert key not in resident._copies
