"""On a GPU, a step that cannot be replayed is an error, and nothing is lost by it."""

import numpy as np
import pytest

import minidl as md
from minidl.runtime.watching import is_dry_run
from minidl_kernels.cuda.runtime import graphs
from tests.capture.steps import LABELS, Trainer, assert_same_as_plain, images, network

pytestmark = pytest.mark.accel


@pytest.mark.parametrize("after", [2, 4], ids=["recording", "replaying"])
def test_a_bad_label_is_the_same_error_and_moves_no_weight(on_gpu, after):
    trainer = Trainer(md.capture)
    trainer.train(after)
    before = trainer.outcome()
    with pytest.raises(ValueError, match="label 3 is not one of the 3 classes"):
        trainer.step(images(0), LABELS + 1)
    for old, new in zip(before, trainer.outcome(), strict=True):
        np.testing.assert_array_equal(new, old)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda loss, y: loss.item(), "reads a value from the GPU"),
        (lambda loss, y: float(loss.array), "cannot be captured"),
        (lambda loss, y: y + 1, "an argument that is on the CPU"),
        (
            lambda loss, y: loss.reshape(1, 1, 1) @ loss.reshape(1, 1, 1) @ np.ones((2, 1, 3)),
            "cuBLAS",
        ),
        (lambda loss, y: md.binary_cross_entropy(loss, loss.detach() > 0), "labels are on the GPU"),
        (lambda loss, y, count=md.Tensor(0.0): count.assign(1), "changes a tensor on the CPU"),  # noqa: B008
        (lambda loss, y: md.dropout([1.0], 0.5, training=True), "runs on the cpu"),
    ],
)
def test_what_cannot_be_replayed_is_refused_and_nothing_is_lost(on_gpu, spoil, message):
    trainer = Trainer(lambda step: md.capture(lambda x, y: [step(x, y), spoil(step(x, y), y)][0]))
    trainer.train(2)
    before = trainer.outcome()
    with pytest.raises(md.CaptureError, match=message):
        trainer.train(1)
    for old, new in zip(before, trainer.outcome(), strict=True):
        np.testing.assert_array_equal(new, old)
    assert np.isfinite(trainer.learn(images(0), LABELS).item())


def test_a_step_that_stores_tensors_is_refused(on_gpu):
    stored = []
    step = md.capture(lambda x: stored.append(x.sum()))
    with pytest.raises(md.CaptureError, match="leaves a new tensor or gradient behind"):
        for number in range(9):
            step(images(number))
    assert [x.item() for x in stored] == [images(n).sum().item() for n in range(3)]


def test_a_step_that_leaves_its_gradients_to_the_caller_is_refused(on_gpu):
    model = network()
    step = md.capture(lambda x, y: md.cross_entropy(model(x), y).backward())
    with pytest.raises(md.CaptureError, match="gradient behind"):
        for number in range(9):
            step(images(number), LABELS)
            for weight in model.parameters():
                assert weight.grad is not None
                weight.grad = None


def test_a_step_that_changes_an_argument_does_so_and_is_then_refused(on_gpu):
    step, total = md.capture(lambda total: total.assign(total + 1)), md.Tensor(0.0, device="cuda")
    step(total)
    step(total)
    with pytest.raises(md.CaptureError, match="changes an argument"):
        step(total)
    assert total.item() == 2


def test_a_bad_label_for_one_optimizer_does_not_advance_another(on_gpu):
    first, second = Trainer(lambda step: step), Trainer(lambda step: step)
    step = md.capture(lambda x, y, z: [first.step(x, y), second.step(x, z)])
    for number in range(4):
        step(images(number), LABELS, LABELS)
    with pytest.raises(ValueError, match="label 3"):
        step(images(0), LABELS, LABELS + 1)
    assert set(first.optimizer.steps) == {4}


def test_a_step_that_moves_on_to_other_tensors_is_refused(on_gpu):
    others, one = [images(n) for n in range(3)], images(0)
    step = md.capture(lambda x: x + (one if is_dry_run() else others[0]))
    step(images(0))
    step(images(0))
    with pytest.raises(md.CaptureError, match="other tensors"):
        step(images(0))


def test_odd_arguments_and_results_are_named(on_gpu):
    with pytest.raises(TypeError, match="takes a function"):
        md.capture(3)
    with pytest.raises(TypeError, match="inside a dict"):
        md.capture(lambda x, options: x)(images(0), {})
    with pytest.raises(md.CaptureError, match="but no float"):
        md.capture(lambda x: x.sum().item())(images(0))


def test_a_step_too_large_for_a_graph_runs_plainly(on_gpu, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_MEMORY_FRACTION", 0)
    assert assert_same_as_plain(lambda trainer: trainer.train(6)) == 7
