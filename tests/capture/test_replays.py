"""A captured step gives exactly what the plain one gives, whatever happens between its calls."""

import functools
from collections import OrderedDict

import numpy as np
import pytest

import minidl as md
from minidl import nn
from minidl.accel.capturing import Captured, captured
from minidl.runtime import sharing
from tests.arrays import normal
from tests.capture import steps
from tests.capture.steps import LABELS, Trainer, assert_same_as_plain, images, network

pytestmark = pytest.mark.accel


@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        (md.cross_entropy, LABELS),
        (md.cross_entropy, np.eye(3, dtype="f")[LABELS]),
        (md.binary_cross_entropy, np.eye(3, dtype=int)[LABELS]),
        (md.mse, normal(6, 3).astype("f")),
        (
            functools.partial(
                md.cross_entropy, weight=[1, 2, 4], label_smoothing=0.1, ignore_index=9
            ),
            np.array([0, 1, 9, 9, 2, 1]),
        ),
        (
            functools.partial(md.binary_cross_entropy, pos_weight=3, ignore_index=9),
            np.array([[0, 1, 9], [1, 0, 0], [9, 9, 9]])[LABELS],
        ),
        (lambda z, y: md.cross_entropy(z[np.array([0, 0, 5, 1, 2, 3])] * [1, 2, 3], y), LABELS),
    ],
)
def test_replays_have_new_inputs_labels_masks_and_settings(either, loss, labels):
    assert assert_same_as_plain(lambda trainer: trainer.train(6, labels), loss=loss) == 3


def assign(trainer):
    trainer.model[0].weight.assign(normal(3, 3, 2, 4))


def eager_step(trainer):
    trainer.learn(images(9), LABELS)
    trainer.python_calls -= 1
    trainer.optimizer.zero_grad()


def evaluate(trainer):
    with trainer.model.evaluating():
        trainer.kept.append(trainer.model(images(9)))


def read(trainer):
    trainer.kept.append(md.Tensor.wrap(trainer.model[0].weight.numpy()))


@pytest.mark.parametrize(
    "change",
    [assign, eager_step, evaluate, read, lambda trainer: setattr(trainer.optimizer, "lr", 0.3)],
)
def test_new_values_need_no_new_recording(either, change):
    assert assert_same_as_plain(lambda t: (t.train(4), change(t), t.train(3))) == 3


def snapshot_then_assign(trainer):
    trainer.kept.append(trainer.model[0].weight.detach())
    assign(trainer)


def new_state(trainer):
    old = trainer.optimizer.state
    trainer.kept += old[0].values()
    trainer.optimizer.state = [{name: slot * 0 for name, slot in slots.items()} for slots in old]


CHANGES = {
    "a snapshot": lambda t: t.kept.append(t.model[0].weight.detach()),
    "a view": lambda t: t.kept.append(t.model[1].running_mean[1:]),
    "a snapshot, then assign": snapshot_then_assign,
    "a deferred value": lambda t: t.kept.append(t.model[0](images(9))),
    "evaluation mode": lambda t: t.model.eval(),
    "freezing": lambda t: t.model[0].freeze(),
    "one weight frozen": lambda t: setattr(t.model[0].bias, "requires_grad", False),
    "an attribute": lambda t: setattr(t.model[4], "rate", 0.6),
    "another layer": lambda t: t.model.__setitem__(2, nn.Tanh()),
    "another type": lambda t: t.model.to(dtype="float64"),
    "new optimizer state": new_state,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_noticed_and_the_step_is_recorded_again(either, name):
    calls = assert_same_as_plain(lambda t: (t.train(4), CHANGES[name](t), t.train(5)))
    assert 3 < calls <= 7


def test_a_gradient_from_outside_is_added_to(either):
    def script(trainer):
        def learn(x, y):
            md.cross_entropy(trainer.model(x), y).backward()
            trainer.optimizer.step()
            trainer.optimizer.zero_grad()

        step = learn if trainer.step == trainer.learn else md.capture(learn)
        for number in range(7):
            if number == 4:
                trainer.model[0].weight.grad = normal(3, 3, 2, 4)
            step(images(number), LABELS)

    assert_same_as_plain(script)


def test_the_caller_may_be_the_one_to_forget_the_gradients(either, replays):
    def script(trainer):
        def learn(x, y):
            md.cross_entropy(trainer.model(x), y).backward()
            trainer.optimizer.step()

        step = learn if trainer.step == trainer.learn else md.capture(learn)
        for number in range(6):
            trainer.optimizer.zero_grad()
            step(images(number), LABELS)

    assert_same_as_plain(script)
    assert len(replays) >= 3


def test_each_shape_has_its_own_recording(either):
    def script(trainer):
        for number, batch in enumerate([6, 6, 4] * 4):
            labels = LABELS[:batch] if either == "cpu" else LABELS[:batch].tolist()
            trainer.kept.append(trainer.step(images(number, batch), labels))

    assert assert_same_as_plain(script) == 6


def test_only_so_many_shapes_are_remembered(either):
    step = Captured(lambda x: x * 2)
    for batch in range(1, 12):
        step(images(0, batch))
    assert len(step.plans) == captured.MAX_PLANS


def test_numbers_and_keywords_choose_the_recording(either):
    scaled = md.capture(lambda x, *, by: {"y": [x * by, None]})
    for by in 2, 2, 2, 3, 3, 3, 2:
        x = images(by)
        np.testing.assert_array_equal(scaled(x, by=by)["y"][0], x.numpy() * by)


def test_tensors_that_it_closes_over_are_read_and_changed(either):
    total, before = (md.Tensor(0.0, device=steps.device) for _ in range(2))
    on_host = md.Tensor(1.0)

    @md.capture
    def add(x):
        old = before.detach()
        before.assign(total)
        total.assign(total + x * on_host.to(steps.device))
        return old

    olds = [add(md.Tensor(float(n), device=steps.device)) for n in range(1, 6)]
    assert [x.item() for x in (*olds, before, total)] == [0, 0, 1, 3, 6, 10, 15]
    on_host.assign(100)
    add(md.Tensor(1.0, device=steps.device))
    assert total.item() == 115


def test_returned_probabilities_still_lead_to_their_logits(either):
    model = network(nn.Softmax()).eval()
    infer = md.capture(model)
    with md.no_grad():
        outputs = [infer(images(n)) for n in range(4)]
        for n, output in enumerate(outputs):
            expected = md.cross_entropy(model(images(n)), LABELS)
            assert md.cross_entropy(output, LABELS).item() == expected.item()


class Switch(nn.Module):
    def __init__(self):
        self.parts = OrderedDict(inner=[nn.ReLU()])

    def flip(self, x):
        return self.parts["inner"][0](x) * (-1 if self.training else 1)

    decorated = md.capture(flip)


@pytest.mark.parametrize(
    "wrap",
    [lambda m: md.capture(m.flip), lambda m: m.decorated],
    ids=["a bound method", "a decorated method"],
)
def test_a_module_is_followed_even_if_it_is_not_called(either, wrap):
    module, x = Switch(), images(0)
    step = wrap(module)
    for change in module.train, module.eval, lambda: module.parts["inner"].insert(0, nn.Tanh()):
        change()
        for _ in range(3):
            np.testing.assert_array_equal(step(x), module.flip(x))


def test_a_training_step_and_an_inference_step_take_turns(either):
    trainer, calls = Trainer(md.capture), []
    infer = md.capture(lambda x: calls.append(0) or trainer.model[0](x))
    for _ in range(6):
        trainer.train(1)
        with md.no_grad():
            np.testing.assert_array_equal(infer(images(0)), trainer.model[0](images(0)))
    if either != "cpu":  # where the weights are prepared anew after each change
        assert trainer.python_calls == 3 and len(calls) == 3


def test_without_exact_reference_counts_a_step_runs_plainly(either, monkeypatch):
    monkeypatch.setattr(sharing, "COUNTS_ARE_EXACT", False)
    assert assert_same_as_plain(lambda trainer: trainer.train(6)) == 6


def test_gradients_flow_through_a_call_that_is_part_of_a_larger_graph(either):
    double, x = (
        md.capture(lambda x: x * 2),
        md.Tensor([1.0], requires_grad=True, device=steps.device),
    )
    for _ in range(4):
        double(x).backward()
    assert x.grad.item() == 8
