"""Putting work off must never change what a user can read."""

import itertools

import numpy as np
import pytest

import minidl as md
from minidl import optim
from minidl_kernels import get_backend
from tests.arrays import assert_close, leaf, normal


def chain(device, activation=md.relu):
    """The leaves, and the output of each step."""
    leaves = [leaf(normal(*shape), device) for shape in [(2, 8, 8, 3), (3, 3, 3, 4), (4,)]]
    convolved = md.conv2d(*leaves)
    activated = activation(convolved)
    return leaves, [convolved, activated, md.max_pool2d(activated, 2)]


def assert_as_if_unfused(device, story):
    """`story(device)` gives tensors. They must equal those of the reference, which never defers."""
    with md.use_backend("reference"):
        expected = story("cpu")
    for ours, theirs in zip(story(device), expected, strict=True):
        assert_close(ours, theirs, 1e-4)


def weighted_sum(x):
    return (x * normal(*x.shape)).sum()


@pytest.mark.accel
def test_an_unwatched_chain_does_run_fused(monkeypatch):
    backend, blocks = get_backend("cpu"), []
    run = backend.conv_block
    monkeypatch.setattr(backend, "conv_block", lambda *a: blocks.append(a[-1]) or run(*a))
    last = chain("cpu")[1][2]
    last.sum().backward()
    assert [(block.activation.name, block.pool.size) for block in blocks] == [("relu", (2, 2))]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_steps_can_be_read_in_any_order(device, order):
    def story(device):
        leaves, steps = chain(device, md.tanh)
        values = [steps[i].numpy() for i in order]
        weighted_sum(steps[2]).backward()
        return [*values, *(x.grad for x in leaves)]

    assert_as_if_unfused(device, story)


@pytest.mark.parametrize("retained", [[0], [1], [2], [0, 1]])
@pytest.mark.parametrize("read_first", [[], [2], [1], [2, 1], [2, 0]])
def test_retained_gradients_whatever_was_read_before(device, retained, read_first):
    def story(device):
        leaves, steps = chain(device)
        for i in read_first:
            steps[i].numpy()
        for i in retained:
            steps[i].retain_grad()
        weighted_sum(steps[2]).backward()
        return [*(steps[i].grad for i in retained), *(x.grad for x in leaves), *steps]

    assert_as_if_unfused(device, story)


def test_retaining_before_the_chain_goes_on(device):
    def story(device):
        leaves, (convolved, *_) = chain(device)
        convolved.retain_grad()
        weighted_sum(md.max_pool2d(md.relu(convolved), 2)).backward()
        return [convolved.grad, *(x.grad for x in leaves)]

    assert_as_if_unfused(device, story)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3), 2)))
@pytest.mark.parametrize("retain", [False, True])
def test_branches_from_the_middle(device, order, retain):
    def story(device):
        leaves, steps = chain(device)
        ends = [md.max_pool2d(steps[0], 2), md.tanh(steps[1]), steps[2]]
        loss = sum(weighted_sum(ends[i]) for i in order) + weighted_sum(steps[order[0]])
        watched = steps[:1] * retain
        for x in watched:
            x.retain_grad()
        loss.backward()
        return [loss, *(x.grad for x in leaves + watched)]

    assert_as_if_unfused(device, story)


@pytest.mark.parametrize("end", range(3))
def test_backward_from_a_step_that_was_never_read(device, end):
    def story(device):
        leaves, steps = chain(device)
        steps[end].backward(normal(*steps[end].shape))
        return [x.grad for x in leaves]

    assert_as_if_unfused(device, story)


def test_deferred_values_are_as_of_the_call(device):
    def story(device):
        (x, w, bias), steps = chain(device)
        with md.no_grad():
            unread = md.relu(md.conv2d(x, w, bias))
        weighted_sum(steps[2]).backward()
        optim.SGD([w, bias], lr=1).step()
        x.assign(np.zeros(x.shape))
        return [unread, *steps, w]

    assert_as_if_unfused(device, story)


def test_a_deferred_value_can_become_a_weight(device):
    def story(device):
        with md.no_grad():
            _, steps = chain(device)
        steps[0].requires_grad = True
        weighted_sum(md.relu(steps[0])).backward()
        optim.SGD(steps[:1], lr=1).step()
        return steps

    assert_as_if_unfused(device, story)


def test_no_grad_in_the_middle_of_a_chain_cuts_it(device):
    _, steps = chain(device)
    with md.no_grad():
        cut = md.relu(steps[0])
    assert not md.max_pool2d(cut, 2).requires_grad


def test_a_fused_chain_notices_stale_weights_and_a_freed_graph(device):
    (_, w, _), steps = chain(device)
    w.assign(w * 2)
    with pytest.raises(RuntimeError, match="changed since"):
        steps[2].sum().backward()
    _, steps = chain(device)
    steps[2].sum().backward()
    with pytest.raises(RuntimeError, match="already freed"):
        steps[2].sum().backward()


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("read_early", [False, True])
def test_deferred_dense_gradients(device, passes, read_early):
    """With a batch this small, the weight's gradient is kept as its two factors."""

    def story(device):
        x, w = leaf(normal(2, 40), device), leaf(normal(40, 40), device)
        for _ in range(passes):
            weighted_sum(md.dense(x, w)).backward()
        early = [w.grad.numpy()] * read_early
        optim.SGD([x, w], lr=0.1, momentum=0.9).step()  # x is one of the factors
        return [*early, w.grad, w, x]

    assert_as_if_unfused(device, story)


def test_a_dense_weight_that_is_shared_computed_or_its_own_input(device):
    w = leaf(normal(20, 20) / 5, device)
    assert md.gradcheck(lambda w: md.dense(md.dense(w[:2], w), w.T * 2) @ w, w, samples=20)


def test_any_activation_runs_in_batch_norms_passes(device):
    inputs = [leaf(normal(*shape, seed=n), device) for n, shape in enumerate([(9, 3), (3,), (3,)])]
    assert md.gradcheck(lambda *a: md.silu(md.batch_norm(*a, training=True)), *inputs)
