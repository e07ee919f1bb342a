"""On the CPU, a step that cannot be replayed runs once for each call, just as if uncaptured."""

import dataclasses
import threading

import numpy as np
import pytest

import minidl as md
from minidl.runtime import watching
from tests.capture.steps import LABELS, assert_same_as_plain, images


class Cube(md.Function):
    def forward(self, x):
        return x**3

    def backward(self, grad):
        raise AssertionError


@dataclasses.dataclass(frozen=True)
class Unhashable:
    scales: list


def written_to(x, y):
    y[y == 2] = 0
    return md.cross_entropy(x.reshape(6, -1), y)


STEPS = {
    "a float": lambda x, y: x.sum().item(),
    "a branch on a value": lambda x, y: x * 2 if x.sum() > 0 else x * 3,
    "NumPy on the values": lambda x, y: md.Tensor(np.sort(x.numpy())),
    "a user's op, last": lambda x, y: Cube()(x),
    "a user's op, then another type": lambda x, y: Cube()(x).to(dtype="float64"),
    "a tensor as an index": lambda x, y: x[x.sum((1, 2, 3)).argmax()],
    "an array as an index": lambda x, y: x[y],
    "an array's integers": lambda x, y: x.sum((1, 2)) * np.eye(2)[(y + 1) // 2 % 2],
    "an array's methods": lambda x, y: x * (y == 1).astype("f").reshape(-1, 1, 1, 1),
    "an array in NumPy's functions": lambda x, y: x * np.bincount(np.concatenate([y, y]))[y[0]],
    "an array that is written to": written_to,
    "an argument changed in place": lambda x, y: x.assign(x * 2) or x * 1,
}


@pytest.mark.parametrize("name", STEPS)
def test_it_gives_the_plain_results_and_runs_once_a_call(replays, name):
    calls = []
    captured = md.capture(lambda x, y: calls.append(0) or STEPS[name](x, y))
    for number in 0, 0, 0, 1, 2, 3, 4:
        ours, theirs = ((images(number), np.roll(LABELS, number) * 1) for _ in range(2))
        result, expected = captured(*ours), STEPS[name](*theirs)
        assert type(result) is type(expected)
        for a, b in zip([result, *ours], [expected, *theirs], strict=True):
            np.testing.assert_array_equal(np.asarray(a), np.asarray(b), strict=True)
    assert len(calls) == 7 and not replays


@pytest.mark.parametrize("odd", [(1, 2), [1], {"a": 1}, np.ones(2), Unhashable([1])], ids=type)
def test_any_argument_arrives_as_it_is(odd):
    seen = []
    step = md.capture(lambda x, odd: seen.append(odd) or x * 2)
    for _ in range(5):
        step(images(0), odd)
    assert len(seen) == 5 and all(item is odd for item in seen)


@pytest.mark.accel
def test_a_module_takes_an_array_as_a_tensor(replays):
    model = md.nn.Sequential(lambda x: (x * 2).exp().mean(1))
    step = md.capture(lambda x, array: model(array) + x.sum())
    for number in range(6):
        array = images(number).numpy().copy()
        np.testing.assert_array_equal(step(images(0), array), model(array) + images(0).sum())
    assert len(replays) == 3


def test_backward_may_come_after_the_step():
    def script(trainer):
        def forward(x, y):
            trainer.python_calls += 1
            return md.cross_entropy(trainer.model(x), y)

        step = forward if trainer.step == trainer.learn else md.capture(forward)
        for number in range(7):
            trainer.optimizer.zero_grad()
            step(images(number), LABELS).backward()
            trainer.optimizer.step()

    assert assert_same_as_plain(script) == 7


@pytest.mark.parametrize("every", [1, 3])
def test_gradients_may_be_left_for_later(every):
    def script(trainer):
        def accumulate(x, y):
            trainer.python_calls += 1
            md.cross_entropy(trainer.model(x), y).backward()

        step = accumulate if trainer.step == trainer.learn else md.capture(accumulate)
        for number in range(1, 13):
            step(images(number), LABELS)
            if number % every == 0:
                trainer.optimizer.step()
                trainer.optimizer.zero_grad()

    assert assert_same_as_plain(script) == 12


@pytest.mark.parametrize(
    "why", ["it reads a value", "it draws a number", "it adds to old gradients"]
)
def test_the_weights_that_it_updates_keep_their_gradients(why):
    def script(trainer):
        rng = np.random.default_rng(0)

        def learn(x, y):
            if why != "it adds to old gradients":
                trainer.optimizer.zero_grad()
            loss = md.cross_entropy(trainer.model(x), y)
            (loss * extra(loss)).backward()
            trainer.optimizer.step()

        extra = {"it reads a value": float, "it draws a number": lambda _: rng.random()}
        extra = extra.get(why, lambda _: 1)
        step = learn if trainer.step == trainer.learn else md.capture(learn)
        for number in range(7):
            step(images(number), LABELS)
            trainer.kept.append(trainer.model[0].weight.grad * 1)

    assert_same_as_plain(script)


def test_an_argument_may_be_given_a_gradient():
    @md.capture
    def step(x):
        x.requires_grad = True
        (x * x).sum().backward()

    for number in range(6):
        step(x := images(number))
        np.testing.assert_array_equal(x.grad, 2 * x.numpy())


@pytest.mark.parametrize("after", range(5))
def test_an_error_in_any_call_leaves_what_the_plain_step_leaves(after):
    def script(trainer):
        trainer.train(after)
        with pytest.raises(ValueError, match="label 3 is not one of the 3 classes"):
            trainer.step(images(0), LABELS + 1)
        trainer.train(5)

    assert_same_as_plain(script)


def test_a_second_thread_does_not_wait_for_the_first():
    @md.capture
    def step(x, depth):
        if depth:
            thread = threading.Thread(target=step, args=(x, 0), daemon=True)
            thread.start()
            thread.join(10)
            assert not thread.is_alive()

    step(images(0), 1)


@pytest.mark.accel
def test_an_argument_that_is_new_each_time_is_not_rehearsed_for_ever():
    watched = []
    step = md.capture(lambda x, number: watched.append(bool(watching.watchers)))
    for number in range(12):
        step(images(0), number)
    assert watched == [True] * 8 + [False] * 4
