"""On the CPU, each op's replay on new inputs has the bits of its plain forward and backward."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings

import minidl as md
from tests.arrays import normal
from tests.ops.catalog import CALLS, LARGE

pytestmark = pytest.mark.accel


def assert_replays(call, replays, arrange):
    def step(*inputs):
        leaves = [x.detach() for x in inputs]
        for x in leaves:
            x.requires_grad = True
        y = call.ours(*map(arrange, leaves))
        (arrange(y) * y.detach()).sum().backward()
        y = call.ours(*map(arrange, leaves))
        (y.sum() * inputs[0].sum()).backward()  # this gradient is a broadcast view
        return y.detach(), [x.grad for x in leaves]

    captured, before = md.capture(step), len(replays)
    for seed in 0, 0, 0, 1, 2:  # equal inputs at first, so that a value which is built in can hide
        values = [
            np.asarray(normal(*shape, seed=9 * seed + n)) for n, shape in enumerate(call.shapes)
        ]
        inputs = [md.Tensor(abs(x) + 0.5 if call.positive else x) for x in values]
        (y, grads), (plain, plain_grads) = captured(*inputs), step(*inputs)
        for ours, theirs in zip([y, *grads], [plain, *plain_grads], strict=True):
            assert ours.numpy().tobytes() == theirs.numpy().tobytes()
    assert len(replays) == before + 2


def same(x):
    return x


def strided(x):
    """The same values, in another order in memory."""
    return (x.T * 1).reshape(-1).reshape(x.shape[::-1]).T if x.ndim > 1 else x


def check_calls(strategy, replays, examples):
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(strategy)
    def check(call):
        for arrange in same, strided:
            assert_replays(call, replays, arrange)

    check()


@pytest.mark.parametrize("name", CALLS)
def test_small_inputs(replays, name):
    check_calls(CALLS[name], replays, settings.default.max_examples // 6)


@pytest.mark.slow  # each fused expression compiles kernels of its own
@pytest.mark.parametrize("name", LARGE)
def test_large_inputs(replays, name):
    check_calls(LARGE[name], replays, settings.default.max_examples // 8)
