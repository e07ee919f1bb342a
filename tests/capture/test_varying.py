"""A replay never freezes what varies. Each story gives a step, and what to do between its calls."""

import collections
import dataclasses
import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest

import minidl as md
from minidl import nn, optim
from tests.capture.steps import LABELS, assert_same_as_plain, images

pytestmark = pytest.mark.accel

SCALE = 1.0
CHANGED_OUTSIDE, CHANGED_INSIDE = [], []


def outside(story):
    CHANGED_OUTSIDE.append(story)


def inside(story):
    CHANGED_INSIDE.append(story)


@dataclasses.dataclass(slots=True)
class Config:
    scale: float = 1.0

    @property
    def twice(self):
        return 2 * self.scale


@outside
def a_closed_over_number():
    scale = 1.0

    def change():
        nonlocal scale
        scale = 3.0

    return lambda x: x * scale, change


@outside
def a_global():
    globals().update(SCALE=1.0)
    return lambda x: x * SCALE, lambda: globals().update(SCALE=3.0)


@outside
def a_module_imported_inside():
    def step(x):
        import tests.capture.test_varying as settings

        return x * settings.SCALE

    import tests.capture.test_varying as settings

    settings.SCALE = 1.0
    return step, lambda: setattr(settings, "SCALE", 3.0)


@outside
def an_array_changed_in_place():
    weights = np.ones(2)
    return lambda x: x * weights, lambda: weights.fill(3)


@outside
def a_property_of_an_object_with_slots():
    config = Config()
    return lambda x: x * config.twice, lambda: setattr(config, "scale", 3.0)


@outside
def an_attribute_that_the_step_does_not_name():
    config = SimpleNamespace(max=9.0)
    return lambda x: md.Tensor.clip(x, **vars(config)), lambda: vars(config).update(max=0.0)


@outside
def an_attribute_that_was_not_there():
    config = SimpleNamespace()
    return lambda x: x * getattr(config, "scale", 1), lambda: vars(config).update(scale=3.0)


@outside
def a_bound_method_of_a_dict():
    get = (options := {"scale": 1.0}).get
    return lambda x: x * get("scale"), lambda: options.update(scale=3.0)


@outside
def a_deque():
    recent = collections.deque([1.0])
    return lambda x: x * sum(recent), lambda: recent.append(2.0)


@outside
def an_attribute_of_a_function():
    def step(x):
        return x * step.scale

    step.scale = 1.0
    return step, lambda: setattr(step, "scale", 3.0)


@outside
def a_function_as_a_layer():
    config = Config()
    model = nn.Sequential(lambda x: x * config.scale)
    return lambda x: model(x), lambda: setattr(config, "scale", 3.0)


@outside
def a_captured_step_within_the_step():
    config = Config()
    inner = md.capture(lambda x: x * config.scale)
    return lambda x: inner(x), lambda: setattr(config, "scale", 3.0)


@outside
def a_tensor_that_is_swapped_for_another():
    held = [images(1)]
    return lambda x: x * held[0], lambda: held.insert(0, images(2))


# Each of these gives the same constants in its first few calls.


@inside
def a_counter_that_it_branches_on():
    calls = 0

    def step(x):
        nonlocal calls
        calls += 1
        return x * 3 if calls > 5 else x * 2

    return step


@inside
def a_counter_that_it_reads_only_once():
    state = SimpleNamespace(calls=0)

    def step(x):
        number = state.calls
        state.calls = number + 1
        return x * (number // 5)

    return step


@inside
def a_counter_under_two_names():
    calls = seen = []
    return lambda x: calls.append(0) or x * (len(seen) // 5)


@inside
def a_list_that_it_uses_up():
    scales = [3.0] * 4 + [1.0] * 5
    return lambda x: x * scales.pop()


@inside
def an_iterator():
    numbers = itertools.count()
    return lambda x: x * (next(numbers) // 5)


@inside
def numpys_random_numbers():
    np.random.seed(0)  # noqa: NPY002
    return lambda x: x * (np.random.random() > 0.8)  # noqa: NPY002


@inside
def pythons_random_numbers():
    random.seed(1)
    return lambda x: x * (random.random() > 0.1)


@inside
def a_generator():
    draw = np.random.default_rng(0).random
    return lambda x: x * (draw() > 0.8)


def results(step, change=lambda: None):
    found = []
    for number in range(9):
        if number == 5:
            change()
        found.append(step(images(0)).numpy())
    assert not np.array_equal(found[:4], found[5:])
    return found


@pytest.mark.parametrize("story", CHANGED_OUTSIDE)
def test_a_change_between_calls_is_noticed(either, replays, story):
    plain = results(*story())
    step, change = story()
    np.testing.assert_array_equal(results(md.capture(step), change), plain)
    assert len(replays) >= 3  # before the change, and again after it


@pytest.mark.parametrize("story", CHANGED_INSIDE)
def test_a_step_that_varies_by_itself_is_not_replayed(either, replays, story):
    plain = results(story())
    np.testing.assert_array_equal(results(md.capture(story())), plain)
    assert not replays


@pytest.mark.parametrize(
    "draw", [lambda: np.random.default_rng().random(), random.SystemRandom().random]
)
def test_numbers_from_the_operating_system_are_not_frozen(either, replays, draw):
    step = md.capture(lambda x: x * (draw() < 2))
    for _ in range(5):
        step(images(0))
    assert not replays


def test_a_tally_does_not_stop_a_replay(either, replays):
    calls, counts, seen = 0, {"calls": 0}, []

    @md.capture
    def step(x):
        nonlocal calls
        calls += 1
        counts["calls"] += 1
        seen.append(x.shape)
        return x * 2

    for _ in range(6):
        step(images(0))
    assert calls == counts["calls"] == len(seen) == 3 and len(replays) >= 3


def test_a_global_is_not_taken_for_an_attribute_of_that_name(either, replays, monkeypatch):
    step = md.capture(lambda x: x.mean())
    for number in range(5):
        monkeypatch.setitem(globals(), "mean", number)
        step(images(0))
    assert replays


def test_an_argument_that_is_changed_in_place_is_noticed(either):
    class Options:
        scale = 1.0

    step, options, x = md.capture(lambda x, options: x * options.scale), Options(), images(0)
    for options.scale in [1.0] * 5 + [2.0]:
        np.testing.assert_array_equal(step(x, options), x.numpy() * options.scale)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: setattr(optimizer, "lr", optimizer.lr * 0.9),
        lambda optimizer: setattr(optimizer, "lr", 0.05 if optimizer.steps[0] < 5 else 0.01),
    ],
)
def test_a_schedule_inside_the_step(either, schedule):
    def script(trainer):
        def learn(x, y):
            schedule(trainer.optimizer)
            return trainer.learn(x, y)

        step = learn if trainer.step == trainer.learn else md.capture(learn)
        trainer.kept += [step(images(n), md.Tensor(LABELS)) for n in range(9)]

    assert assert_same_as_plain(script) == 9


def test_a_gradient_that_arrives_after_the_recording_is_used(either):
    weight = md.Tensor([1.0], requires_grad=True, device=either)
    optimizer = optim.SGD([weight], lr=1)
    update = md.capture(lambda x: optimizer.step() or x * 2)
    for _ in range(5):
        update(images(0))
    (weight * 3).backward()
    update(images(0))
    assert weight.item() == -2
