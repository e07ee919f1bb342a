import numpy as np
import pytest

import minidl as md
from minidl import explain, nn, optim
from minidl.training import cosine
from tests.cli.samples import assert_refused, make_folder
from tests.training.toys import assert_same, blobs, convnet, weights

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("good_epochs", [0, 2])
@pytest.mark.parametrize(("batch_size", "rate"), [(10, 1e38), (30, 1e38), (30, 1e16)])
def test_a_run_that_diverges_ends_on_its_last_good_weights(device, good_epochs, batch_size, rate):
    """With one step an epoch, the fatal update is the epoch's last, and no loss has seen it."""
    model = convnet().to(device)
    adam, seen = optim.Adam(model.parameters()), [weights(model)]
    options = {
        "optimizer": adam,
        "batch_size": batch_size,
        "callbacks": [lambda run: seen.append(weights(model))],
    }
    with pytest.raises(FloatingPointError, match=f"epoch {good_epochs + 1}.*weights are back"):
        md.fit(
            model, blobs(), epochs=5, schedule=[*[0.01] * good_epochs, rate].__getitem__, **options
        )
    assert_same(weights(model), seen[good_epochs])
    adam.lr = 0.01
    assert md.fit(model, blobs(), **options).loss[0] < 3


def test_a_weight_of_the_loss_goes_back_too():
    model, scale = convnet(), md.Tensor(1.0, requires_grad=True)
    options = {"optimizer": optim.SGD([*model.parameters(), scale], 1e38)}
    with pytest.raises(FloatingPointError):
        md.fit(model, blobs(), loss=lambda out, y: md.cross_entropy(out * scale, y), **options)
    assert scale.item() == 1


class Stream(md.data.Dataset):
    """Samples that cannot be looked through beforehand."""

    def __init__(self, x, y):
        super().__init__(x.shape[1:], y)
        self.source = x

    def read(self, index, out, rng=None):
        out[...] = self.source[index]


@pytest.mark.parametrize(
    ("kind", "value"),
    [(tuple, 1e20), (tuple, -1e6), (tuple, np.nan), (Stream, 1e20), (Stream, np.inf)],
)
def test_a_wild_input_spoils_neither_statistics_nor_checkpoint(device, tmp_path, kind, value):
    x, y = blobs()
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm(), nn.Dense(3), input_shape=(6, 6, 1))
    options = {"checkpoint": tmp_path / "run", "resume": True}
    md.fit(model.to(device), (x, y), **options)
    before, x[3, 2, 2] = weights(model), value
    with pytest.raises(FloatingPointError, match="NaN or infinite"):
        md.fit(model, (x, y) if kind is tuple else Stream(x, y), epochs=3, **options)
    assert_same(weights(model), before)
    assert_same(weights(md.load(tmp_path / "run")), before)


def test_a_constant_may_be_infinite():
    class Masked(nn.Module):
        def __init__(self):
            self.inner, self.mask = convnet(4), md.Tensor([0, 0, 0, -np.inf])

        def forward(self, x):
            return self.inner(x) + self.mask

    model = Masked()
    assert md.fit(model, blobs(), epochs=2).epochs == 2
    assert not md.predict(model, blobs()).probabilities[:, 3].any()


@pytest.mark.parametrize("outputs", [1, 3])
def test_nan_is_never_a_class(outputs):
    model, (x, y) = convnet(outputs), blobs(classes=2)
    x[7] = np.nan
    for use in (
        lambda: md.evaluate(model, (x, y)),
        lambda: md.evaluate(model, (x, y), loss=lambda out, _: out[0].sum()),
        lambda: explain.saliency(model, x[7]),
    ):
        with pytest.raises(FloatingPointError, match="is NaN"):
            use()
    with pytest.raises(FloatingPointError, match="NaN for input 7"):
        md.predict(model, x)


def test_the_command_fails_on_nan(cli, tmp_path):
    make_folder(tmp_path / "d", count=1)
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm(), nn.Dense(2), input_shape=(8, 8, 3))
    model[1].running_var.assign(np.full(192, np.nan))
    md.save(model, "model", like=md.data.image_folder("d", 8))
    assert_refused(cli("predict model d"), "NaN for d/cat/0.png")


def statistics_move(model):
    before = weights(model)
    md.fit(model, blobs())
    return any((weights(model)[n] != before[n]).any() for n in before if "running" in n)


def test_a_part_in_evaluation_mode_stays_in_it(tmp_path):
    md.save(convnet(), tmp_path / "model")
    for model in convnet(), md.load(tmp_path / "model"):
        model[2].eval()
        assert not statistics_move(model) and not model[2].training
    model = convnet().eval()
    model[5].train()
    assert not statistics_move(model)
    model, modes = convnet(), []
    model[:5].eval()
    md.fit(model, blobs(), callbacks=[lambda run: modes.extend(m.training for m in model)])
    assert modes == [False] * 5 + [True]


def test_a_whole_model_in_evaluation_mode_is_trained(tmp_path):
    md.save(convnet(), tmp_path / "model")
    assert statistics_move(convnet().eval())
    assert statistics_move(convnet()[:].eval())
    assert statistics_move(nn.Sequential(*convnet().eval()[:5], nn.Dense(3)))
    assert statistics_move(nn.Sequential(md.load(tmp_path / "model"), nn.Dense(3)))
    assert statistics_move(md.load(tmp_path / "model"))
    assert statistics_move(nn.Sequential(md.load(tmp_path / "model")[:5], nn.Dense(3)))


@pytest.fixture
def resume(tmp_path):
    return lambda **options: md.fit(
        convnet(), blobs(), checkpoint=tmp_path / "run", resume=True, **options
    )


def test_an_early_stop_is_reconsidered_on_resuming(resume):
    x, y = blobs()
    options = {"epochs": 40, "validation": (x, (y + 1) % 3), "schedule": lambda _: 0.05}
    first = resume(patience=2, **options)
    assert resume(patience=2, **options) == first
    assert resume(patience=5, **options).epochs == first.epochs + 3
    last = resume(**options)
    assert (last.epochs, last.stopped) == (40, None)


def test_a_callback_s_stop_lasts_as_long_as_the_callback(resume):
    enough = [lambda run: run.stop("enough")]
    resume(epochs=3, callbacks=enough)
    assert resume(epochs=3, callbacks=enough).stopped == "enough"
    assert resume(epochs=3).epochs == 3


@pytest.mark.parametrize("schedule", [cosine(0.1, 2), lambda epoch: max(0.1 - 0.05 * epoch, 0)])
def test_no_epoch_runs_after_a_schedule_has_run_out(resume, schedule):
    history = resume(epochs=4, schedule=schedule)
    assert history.epochs == 2 and "rate is 0 from epoch 3" in history.stopped
    with pytest.raises(ValueError, match="one for all 4 epochs"):
        resume(epochs=4, schedule=schedule)
    assert min(resume(epochs=4, schedule=cosine(0.1, 4)).lr[2:]) > 0


def test_a_schedule_may_pass_through_0(resume):
    assert resume(epochs=4, schedule=[0, 0.1, 0, 0.1].__getitem__).epochs == 4


def test_a_name_is_not_taken_for_true(resume):
    with pytest.raises(TypeError, match="goes in `checkpoint`"):
        md.fit(convnet(), blobs(), checkpoint="new", resume="old")
    with pytest.raises(TypeError, match="call it on the layer"):
        convnet().freeze("0")
