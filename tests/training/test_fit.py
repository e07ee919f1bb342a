import gc
import io
import signal
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
from PIL import Image

import minidl as md
from minidl import data, nn, optim
from minidl.runtime import randomness
from minidl.training import Callback, GradientNorms, cosine, step_decay
from tests.training.toys import assert_same, blobs, convnet, passthrough, weights


def hooks(**methods):
    return type("Hooks", (Callback,), {k: staticmethod(f) for k, f in methods.items()})()


def still(model):
    return optim.SGD(model.parameters(), 0)


def test_is_the_hand_written_loop(device):
    x, y = blobs()
    by_hand, losses, right = convnet().to(device), [], 0
    optimizer = optim.Adam(by_hand.parameters())
    md.seed(1)
    randomness.new_key()  # fit draws the seed of its shuffling first
    for start in range(0, 30, 10):
        optimizer.zero_grad()
        output = by_hand(x[start : start + 10])
        loss = md.cross_entropy(output, y[start : start + 10])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        right += (output.numpy().argmax(1) == y[start : start + 10]).sum()
    model = convnet().to(device)
    md.seed(1)
    history = md.fit(model, (x, y), batch_size=10, shuffle=False)
    assert_same(weights(model), weights(by_hand))
    assert history.loss == pytest.approx([np.mean(losses)])
    assert history.accuracy == [right / 30]


@pytest.mark.parametrize(
    ("outputs", "activation", "one_hot", "loss"),
    [
        (3, None, False, None),
        (3, "softmax", False, md.cross_entropy),
        (3, "softmax", True, None),
        (3, "sigmoid", False, None),
        (3, "sigmoid", True, md.mse),
        (1, None, False, None),
        (1, "sigmoid", False, md.binary_cross_entropy),
    ],
)
def test_learns_in_every_style(outputs, activation, one_hot, loss):
    (x, y), (vx, vy) = (blobs(60, max(outputs, 2), seed) for seed in (0, 1))
    y, vy = (np.eye(3)[labels] if one_hot else labels for labels in (y, vy))
    model = convnet(outputs, activation)
    adam = optim.Adam(model.parameters(), 0.03)
    history = md.fit(model, (x, y), optimizer=adam, loss=loss, epochs=25, validation=(vx, vy))
    assert history.loss[-1] < history.loss[0] / 2
    assert history.accuracy[-1] > 0.85
    assert history.val_accuracy[-1] > 0.9


def test_regression_has_no_accuracy():
    x = np.linspace(-1, 1, 20)[:, None]
    model = nn.Sequential(nn.Dense(1), input_shape=(1,))
    pair, sgd = (x, 3 * x[:, 0] + 1), optim.SGD(model.parameters(), 0.4)
    history = md.fit(model, pair, optimizer=sgd, epochs=40, validation=pair)
    assert list(history.curves()) == ["loss", "val_loss"]
    assert md.predict(model, [[2.0]]).outputs.item() == pytest.approx(7, abs=1e-3)


def test_a_short_batch_counts_for_less():
    model, pair = passthrough(1), ([[10.0], [10.0], [9.0]], [0.5, 0.5, 0.5])
    options = {"loss": lambda output, _: output.mean(), "batch_size": 2}
    history = md.fit(model, pair, optimizer=still(model), shuffle=False, **options)
    assert history.loss == pytest.approx([29 / 3])
    assert md.evaluate(model, pair, **options).loss == pytest.approx(29 / 3)


def test_data_sorted_by_class_validates_on_every_class():
    x, y = blobs()
    _, validation = data.split((x[np.argsort(y)], np.sort(y)), 0.2)
    assert md.evaluate(convnet(), validation).confusion.sum(1).tolist() == [2, 2, 2]


@md.use_backend("cpu")
def test_idle_weights_leave_no_subnormal_state():
    model = passthrough(1)
    adam, x = optim.Adam(model.parameters()), np.eye(2001, 1)
    pair = x, np.zeros(2001)
    md.fit(model, pair, optimizer=adam, loss=md.mse, batch_size=1, shuffle=False)
    mean = abs(adam.state[0]["mean"].item())
    assert adam.steps[0] == 2001
    assert mean == 0 or mean >= np.finfo(np.float32).tiny


class Recorder(nn.Module):
    """Notes the samples that training shows it."""

    def __init__(self):
        self.out, self.seen = nn.Dense(2), []

    def forward(self, x):
        if self.training:
            self.seen += x.numpy().ravel().astype(int).tolist()
        return self.out(x)


@pytest.mark.parametrize("shuffle", [False, True])
def test_short_epochs_carry_on_through_the_data(shuffle):
    model, pair = Recorder(), (np.arange(10)[:, None], np.arange(10) % 2)
    history = md.fit(model, pair, epochs=5, batch_size=2, steps_per_epoch=2, shuffle=shuffle)
    first, second = model.seen[:10], model.seen[10:]
    assert history.epochs == 5
    assert sorted(first) == sorted(second) == list(range(10))
    assert (first != second) == shuffle


def test_batch_norm_is_spared_a_batch_of_one():
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm(), nn.Dense(3), input_shape=(6, 6, 1))
    adam = optim.Adam(model.parameters())
    md.fit(model, blobs(21), optimizer=adam, batch_size=10, epochs=2)
    assert set(adam.steps) == {4}


def test_schedules():
    history = md.fit(convnet(), blobs(), epochs=4, schedule=cosine(0.1, 4))
    assert history.lr == pytest.approx([0.1, 0.0853553, 0.05, 0.0146447], abs=1e-6)
    assert [step_decay(1, 2, 0.5)(epoch) for epoch in range(5)] == [1, 1, 0.5, 0.5, 0.25]
    model = convnet()
    before = model[0].weight.numpy()
    md.fit(model, blobs(), schedule=lambda epoch: 0)
    np.testing.assert_array_equal(model[0].weight.numpy(), before)


def test_early_stopping_ends_on_the_best_weights():
    (x, y), model = blobs(), convnet()
    wrong, adam = (x, (y + 1) % 3), optim.Adam(model.parameters(), 0.05)
    history = md.fit(model, (x, y), optimizer=adam, epochs=50, validation=wrong, patience=3)
    assert history.epochs == np.argmin(history.val_loss) + 4 < 50
    assert "stopped early" in history.stopped
    assert md.evaluate(model, wrong).loss == min(history.val_loss)


def test_callbacks_see_gradients_and_can_stop():
    model, norms, seen, epochs = convnet(), GradientNorms(), [], []
    watcher = hooks(
        after_backward=lambda run: seen.append(np.linalg.norm(model[5].weight.grad.numpy())),
        after_step=lambda run: run.step == 7 and run.stop("enough"),
    )
    callbacks = [norms, watcher, lambda run: epochs.append(run.history.epochs)]
    history = md.fit(model, blobs(), epochs=5, batch_size=10, callbacks=callbacks)
    assert (history.stopped, epochs, len(seen)) == ("enough", [1, 2], 7)
    assert norms.norms.keys() == model.named_parameters().keys()
    assert norms.norms["5.weight"] == pytest.approx(seen, rel=1e-5)


def test_nan_names_the_epoch_and_step():
    calls = iter(range(1, 1000))

    def loss(output, labels):
        return md.cross_entropy(output, labels) * (np.nan if next(calls) == 8 else 1)

    with pytest.raises(FloatingPointError, match=r"loss became NaN.* epoch 2, step 3:"):
        md.fit(convnet(), blobs(), loss=loss, epochs=3, batch_size=6)


def test_ctrl_c_in_the_middle_of_an_update_finishes_the_step():
    class Interrupted(optim.Adam):
        def settings(self, step):
            if self.steps[:3] == [5, 5, 4]:
                signal.raise_signal(signal.SIGINT)
            return super().settings(step)

    expected = convnet()
    stop = hooks(after_step=lambda run: run.step == 5 and run.stop())
    md.fit(expected, blobs(), epochs=9, batch_size=10, callbacks=[stop])
    model = convnet()
    optimizer = Interrupted(model.parameters())
    history = md.fit(model, blobs(), optimizer=optimizer, epochs=9, batch_size=10)
    assert (history.stopped, history.epochs) == ("interrupted", 1)
    assert_same(weights(model), weights(expected))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_runs_in_another_thread():
    results = []

    def work():
        with md.use_backend("reference"), md.no_grad():
            results.append(md.fit(convnet(), blobs(), epochs=2))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert results[0].epochs == 2


def test_no_step_waits_for_a_value(monkeypatch):
    model, fetched = convnet(), []
    backend = type(model[0].weight.backend)
    monkeypatch.setattr("minidl.training.loop.READ_EVERY", 1e9)
    monkeypatch.setattr(backend, "download", lambda _, array: fetched.append(array.dtype) or array)
    md.fit(model, blobs(60), batch_size=2)
    # The losses of the first step, then of the other 29; the weights before and after the epoch.
    assert fetched.count(np.float32) == 2 + 2 * len(model.state())


def test_a_step_leaves_nothing_behind():
    model, arrays, alive = convnet(), [], []

    def note(module, inputs, forward):
        output = forward(*inputs)
        arrays.append(weakref.ref(output.array))
        return output

    watcher = hooks(
        after_backward=lambda run: arrays.extend(
            weakref.ref(weight.grad.array) for weight in model.parameters()
        ),
        after_step=lambda run: alive.append(sum(array() is not None for array in arrays)),
    )
    gc.disable()
    try:
        with nn.observe(note):
            md.fit(model, blobs(), batch_size=10, callbacks=[watcher])
    finally:
        gc.enable()
    assert arrays
    assert alive == [0, 0, 0]


def test_copies_the_data_once():
    x, y = np.ones((2000, 1000), np.float32), np.arange(2000) % 2
    model = nn.Sequential(nn.Dense(2), input_shape=(1000,))
    tracemalloc.start()
    md.fit(model, (x, y), epochs=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.3 * x.nbytes


def test_classes_are_matched_by_name():
    x, y = blobs(60)
    names, model = np.array(["a", "b", "c"])[y], convnet()
    without_b = x[y != 1], names[y != 1]
    adam = optim.Adam(model.parameters(), 0.03)
    history = md.fit(model, (x, names), optimizer=adam, epochs=25, validation=without_b)
    assert history.val_accuracy[-1] == 1
    assert md.evaluate(model, without_b).confusion.tolist() == [[20, 0, 0], [0, 0, 0], [0, 0, 20]]
    md.fit(model, without_b)
    assert model.classes == ["a", "b", "c"]
    with pytest.raises(ValueError, match="unknown class 'd'"):
        md.fit(model, (x, np.array(["a", "b", "d"])[y]))
    md.fit(model, (x, np.array(["x", "y", "z"])[y]))
    assert model.classes == ["x", "y", "z"]
    model[5] = nn.Dense(2)
    md.fit(model, without_b)
    assert model.classes == ["a", "c"]


def test_model_learns_its_preprocessing_and_only_training_is_augmented(tmp_path):
    for index in range(6):
        (folder := tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        Image.new("L", (9, 9), 40 * index).save(folder / f"{index}.png")
    calls = []
    pictures = data.image_folder(tmp_path, 6, mode="L", augment=lambda x, _: calls.append(1) or x)
    model = nn.Sequential(nn.Flatten(), nn.Dense(2))
    md.fit(model, pictures, validation=pictures, epochs=2, shuffle=False)
    assert (model.classes, model.input_shape) == (["a", "b"], (6, 6, 1))
    expected = md.predict(model, pictures).probabilities
    for inputs in tmp_path, pictures.paths, [Image.open(path) for path in pictures.paths]:
        np.testing.assert_array_equal(md.predict(model, inputs).probabilities, expected)
    assert len(calls) == 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"patience": 2}, "needs validation"),
        ({"resume": True}, "needs the checkpoint"),
        ({"optimizer": "adam"}, "expected an optimizer"),
        ({"optimizer": optim.SGD(passthrough(2).parameters())}, "none of this model's"),
        ({"validation": (np.zeros((2, 9, 9, 1)), [0, 1])}, "layer 5"),
        ({"validation": (np.zeros((2, 6, 6, 1)), [0, 7])}, "label 7"),
        ({"validation": 0.2}, "expected a dataset"),
        ({"train": (np.zeros((2, 6, 6, 1)), ["a", "b"])}, r"3 output\(s\).* 2 classes"),
        ({"train": (np.zeros((0, 6, 6, 1)), [])}, "no samples"),
        ({"callbacks": [GradientNorms]}, "Callback instance"),
        ({"loss": lambda output, _: output}, "one number"),
    ],
)
def test_mistakes_show_before_any_update(options, message):
    model = convnet()
    before = model[0].weight.numpy()
    with pytest.raises((ValueError, TypeError), match=message):
        md.fit(model, **{"train": blobs(), **options})
    np.testing.assert_array_equal(model[0].weight.numpy(), before)


def test_speaks_on_a_terminal_or_when_asked(capsys, monkeypatch):
    md.fit(convnet(), blobs())
    assert capsys.readouterr() == ("", "")
    md.fit(convnet(), blobs(), epochs=2, verbose=True)
    out, err = capsys.readouterr()
    assert (out.count("accuracy"), err) == (2, "")

    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    md.fit(convnet(), blobs())
    assert all(word in terminal.getvalue() for word in ("loss", "accuracy", "images/s", "left"))


def test_history_plots_itself(tmp_path):
    history = md.fit(convnet(), blobs(), epochs=3, validation=blobs())
    figure = history.plot(tmp_path / "curves.png")
    drawn = [list(line.get_ydata()) for axes in figure.axes for line in axes.lines]
    assert drawn == [history.loss, history.val_loss, history.accuracy, history.val_accuracy]
    assert Image.open(tmp_path / "curves.png").format == "PNG"
