import errno
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import minidl as md
from minidl import nn, optim, saving
from minidl.training import GradientNorms, cosine
from tests.training.toys import assert_same, blobs, convnet, passthrough, weights

HERE = Path(__file__).parent
KILLS = int(os.environ.get("MINIDL_TEST_KILLS", 3))


def train(path, epochs, seed=0, **options):
    model, norms = convnet(seed=seed), GradientNorms()
    usual = {"batch_size": 8, "steps_per_epoch": 3, "schedule": cosine(0.05, 4)}
    history = md.fit(
        model,
        blobs(),
        epochs=epochs,
        callbacks=[norms],
        checkpoint=path,
        resume=path is not None,
        **{"validation": blobs(seed=1), **usual, **options},
    )
    return weights(model), history, norms.norms


def python(call):
    """Start a process that calls a function of this file."""
    code = (
        f"from tests.training.test_checkpoints import *\nwith md.use_backend('reference'): {call}"
    )
    return subprocess.Popen([sys.executable, "-c", code], cwd=HERE.parents[1], stdout=-1, text=True)


def assert_same_run(a, b):
    assert_same(a[0], b[0])
    assert a[1:] == b[1:]


def test_two_epochs_and_two_more_in_a_new_process_are_four(tmp_path):
    path = tmp_path / "run.safetensors"
    with python(f"train({str(path)!r}, 2)") as process:
        assert process.wait() == 0
    resumed = train(path, 4, seed=99)
    assert_same_run(resumed, train(None, 4))
    assert_same(weights(md.load(path)), resumed[0])


def test_resumes_exactly_on_every_back_end(device, tmp_path):
    def run(path, epochs, seed):
        model = convnet(seed=seed).to(device)
        md.fit(model, blobs(), epochs=epochs, batch_size=10, checkpoint=path, resume=True)
        return weights(model)

    run(tmp_path / "split", 1, seed=0)
    assert_same(run(tmp_path / "split", 2, seed=1), run(tmp_path / "whole", 2, seed=0))


def test_early_stopping_remembers_the_best_epoch(tmp_path):
    x, y = blobs()
    options = {"validation": (x, (y + 1) % 3), "patience": 3, "schedule": lambda _: 0.05}
    whole = train(None, 30, **options)
    assert whole[1].stopped
    train(tmp_path / "run", whole[1].epochs - 1, **options)
    assert_same_run(train(tmp_path / "run", 30, seed=5, **options), whole)
    assert_same_run(train(tmp_path / "run", 30, seed=6, **options), whole)


def test_learning_rate_carries_on_unless_another_is_given(tmp_path):
    def halve(run):
        run.optimizer.lr /= 2

    def rates(lr, epochs):
        model = convnet()
        options = {"checkpoint": tmp_path / "run", "resume": True, "callbacks": [halve]}
        sgd = optim.SGD(model.parameters(), lr)
        return md.fit(model, blobs(), optimizer=sgd, epochs=epochs, **options).lr

    rates(0.08, 1)
    assert rates(0.08, 2) == [0.08, 0.04]
    assert rates(0.001, 3) == [0.08, 0.04, 0.001]


def small_run(path, epochs):
    model, pair = passthrough(2), ([[1, 2], [3, -1], [0, 1], [-2, 1]], list("abba"))
    options = {"checkpoint": path, "resume": True, "shuffle": False, "patience": 5}
    adam = optim.Adam(model.parameters(), 0.1)
    history = md.fit(
        model, pair, optimizer=adam, epochs=epochs, batch_size=2, validation=pair, **options
    )
    return model[0].weight.numpy(), history


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_each_version_resumes(tmp_path, version):
    """Never regenerate these files: they stand for those that people have saved."""
    old = shutil.copy(HERE / f"checkpoint_v{version}.safetensors", tmp_path)
    assert saving.read_file(old)[1]["checkpoint"]["version"] == version
    seconds = saving.read_file(old)[1]["checkpoint"]["history"]["seconds"]
    (weight, history), (expected, fresh) = small_run(old, 4), small_run(tmp_path / "new", 4)
    assert history.seconds[:2] == seconds  # these two epochs were not run again
    assert history.val_loss == pytest.approx(fresh.val_loss, rel=1e-5)
    np.testing.assert_allclose(weight, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda arrays, info: info.pop("checkpoint"), "not the state of a run"),
        (lambda arrays, info: info["checkpoint"].update(version=3), "version 3"),
        (lambda arrays, info: info["checkpoint"].update(step=7), "inconsistent"),
        (lambda arrays, info: info["checkpoint"].update(history=3), "inconsistent"),
        (lambda arrays, info: info["checkpoint"].update(random=[]), "inconsistent"),
        (lambda arrays, info: info["checkpoint"]["settings"].update(batch_size=4), "batch_size 4"),
        (lambda arrays, info: info["checkpoint"]["settings"].update(optimizer="SGD"), "'SGD'"),
        (lambda arrays, info: arrays.pop("/optimizer/0/1"), "does not fit"),
        (lambda arrays, info: arrays.pop("0.weight"), "missing"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path, change, message):
    path, model = tmp_path / "run", convnet(seed=1)
    md.fit(convnet(), blobs(), checkpoint=path)
    arrays, info = saving.read_file(path)
    change(arrays, info)
    saving.write_file(path, arrays, info)
    before, contents = weights(model), path.read_bytes()
    with pytest.raises(ValueError, match=f"cannot resume from .*{message}"):
        md.fit(model, blobs(), epochs=2, checkpoint=path, resume=True)
    assert_same(weights(model), before)
    assert path.read_bytes() == contents


def test_another_file_is_never_replaced_and_a_bad_place_shows_at_once(tmp_path):
    notes, epochs = tmp_path / "notes.txt", []
    notes.write_text("mine")
    for path, resume in (notes, False), (notes, True), (notes / "run", True), (tmp_path, True):
        with pytest.raises((OSError, ValueError)):
            md.fit(convnet(), blobs(), checkpoint=path, resume=resume, callbacks=[epochs.append])
    assert (notes.read_text(), epochs) == ("mine", [])


def test_nan_in_the_last_update_is_not_saved(tmp_path):
    model, path = convnet(), tmp_path / "run"
    with pytest.raises(FloatingPointError, match="epoch 2"), np.errstate(all="ignore"):
        md.fit(model, blobs(), epochs=3, checkpoint=path, schedule=lambda epoch: 1e300 * epoch)
    assert all(np.isfinite(array).all() for array in weights(md.load(path)).values())


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    def full(descriptor):
        os.ftruncate(descriptor, 100)
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "run"
    train(path, 2)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match="No space left"):
            train(path, 4)
    assert list(tmp_path.iterdir()) == [path]
    assert_same_run(train(path, 4), train(None, 4))


def heavy_run(path, epochs):
    """Mostly checkpointing: one step an epoch, and a file of 6 MB."""
    md.seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Dense(12_000), nn.Dropout(0.5), nn.Dense(3))
    options = {"checkpoint": path, "resume": path is not None}
    report = [lambda run: print(run.history.epochs, flush=True)]
    md.fit(model, blobs(4), epochs=epochs, callbacks=report, **options)
    return weights(model)


def test_killing_the_process_while_it_writes_loses_nothing(tmp_path):
    path, rng, cut_short = tmp_path / "run", np.random.default_rng(0), 0
    while cut_short < KILLS:
        with python(f"heavy_run({str(path)!r}, 10**6)") as process:
            try:
                process.stdout.readline()
                saved = int(process.stdout.readline()) - 1
                while process.poll() is None and len(list(tmp_path.iterdir())) < 2:
                    time.sleep(1e-4)
                time.sleep(rng.uniform(0, 2e-3))
            finally:
                process.kill()
        for partial in set(tmp_path.iterdir()) - {path}:
            partial.unlink()
            cut_short += 1
        epochs = len(saving.read_file(path)[1]["checkpoint"]["history"]["loss"])
        assert epochs >= saved
    assert_same(heavy_run(path, epochs + 1), heavy_run(None, epochs + 1))


@pytest.mark.parametrize("by_callback", [False, True])
def test_unfreezing_outlasts_a_resume(tmp_path, by_callback):
    options = {"checkpoint": tmp_path / "run", "resume": True}
    callbacks = [lambda run: run.model.unfreeze()] * by_callback
    model = convnet()
    model[:3].freeze()
    md.fit(model, blobs(), callbacks=callbacks, **options)
    before = weights(model)
    model[:3].freeze(by_callback)
    md.fit(model, blobs(), epochs=2, **options)
    for name in "0.weight", "2.running_mean":
        assert (weights(model)[name] != before[name]).any()
