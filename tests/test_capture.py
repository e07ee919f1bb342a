"""A captured step gives exactly what the plain one gives, whatever happens between its calls."""

import functools
import gc
import sys
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minidl as md
from minidl import nn, optim
from minidl.accel import capturing
from minidl.runtime import sharing
from minidl_kernels.cuda.runtime import graphs
from tests.arrays import normal

pytestmark = pytest.mark.accel

LABELS = np.arange(6) % 3


def images(number, batch=6):
    values = np.random.default_rng(number).standard_normal((batch, 5, 5, 2))
    return md.Tensor(values, device="cuda")


def network(*last):
    md.seed(0)
    layers = nn.Conv2D(4, 3), nn.BatchNorm(), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2), nn.Dense(3)
    return nn.Sequential(*layers, *last, input_shape=(5, 5, 2)).to("cuda")


class Trainer:
    def __init__(self, wrap, loss=md.cross_entropy):
        self.model, self.loss, self.python_calls = network(), loss, 0
        self.optimizer = optim.Adam(self.model.parameters(), 0.05)
        self.step, self.kept = wrap(self.learn), []

    def learn(self, x, y):
        self.python_calls += 1
        self.optimizer.zero_grad()
        loss = self.loss(self.model(x), y)
        loss.backward()
        self.optimizer.step()
        return loss

    def train(self, count, labels=LABELS):
        self.kept += [self.step(images(n), np.roll(labels, n, 0)) for n in range(count)]

    def outcome(self):
        state = [slot for slots in self.optimizer.state for slot in slots.values()]
        tensors = [*self.kept, *self.model.state().values(), *state]
        return [*(tensor.numpy() for tensor in tensors), self.optimizer.steps]


def assert_same_as_plain(script, **options):
    """Gives how often the captured step's Python ran."""
    outcomes = []
    for wrap in lambda step: step, md.capture:
        trainer = Trainer(wrap, **options)
        script(trainer)
        outcomes.append(trainer.outcome())
    for plain, captured in zip(*outcomes, strict=True):
        np.testing.assert_array_equal(captured, plain)
    return trainer.python_calls


@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        (md.cross_entropy, LABELS),
        (md.cross_entropy, np.eye(3)[LABELS]),
        (md.binary_cross_entropy, np.eye(3, dtype=int)[LABELS]),
        (md.mse, normal(6, 3)),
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
def test_replays_have_new_inputs_labels_masks_and_settings(cuda, loss, labels):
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


@pytest.mark.parametrize(
    "change", [assign, eager_step, evaluate, lambda trainer: setattr(trainer.optimizer, "lr", 0.3)]
)
def test_new_values_need_no_new_recording(cuda, change):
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
def test_a_change_is_noticed_and_the_step_is_recorded_again(cuda, name):
    calls = assert_same_as_plain(lambda t: (t.train(4), CHANGES[name](t), t.train(5)))
    assert 3 < calls <= 6


def test_a_gradient_from_outside_is_added_to(cuda):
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


def test_each_shape_has_its_own_recording(cuda):
    def script(trainer):
        for number, batch in enumerate([6, 6, 4] * 4):
            trainer.kept.append(trainer.step(images(number, batch), LABELS[:batch].tolist()))

    assert assert_same_as_plain(script) == 5


def test_only_so_many_shapes_are_remembered(cuda):
    captured = capturing.Captured(lambda x: x * 2)
    for batch in range(1, 12):
        captured(images(0, batch))
    assert len(captured.plans) == capturing.captured.MAX_PLANS


def test_numbers_and_keywords_choose_the_recording(cuda):
    scaled = md.capture(lambda x, *, by: {"y": [x * by, None]})
    for by in 2, 2, 2, 3, 3, 3, 2:
        x = images(by)
        np.testing.assert_array_equal(scaled(x, by=by)["y"][0], x.numpy() * by)


def test_tensors_that_it_closes_over_are_read_and_changed(cuda):
    total, before = (md.Tensor(0.0, device="cuda") for _ in range(2))
    on_host = md.Tensor(1.0)

    @md.capture
    def add(x):
        old = before.detach()
        before.assign(total)
        total.assign(total + x * on_host.to("cuda"))
        return old

    olds = [add(md.Tensor(float(n), device="cuda")) for n in range(1, 6)]
    assert [x.item() for x in (*olds, before, total)] == [0, 0, 1, 3, 6, 10, 15]
    on_host.assign(100)
    add(md.Tensor(1.0, device="cuda"))
    assert total.item() == 115


def test_returned_probabilities_still_lead_to_their_logits(cuda):
    model = network(nn.Softmax()).eval()
    infer = md.capture(model)
    with md.no_grad():
        outputs = [infer(images(n)) for n in range(4)]
        for n, output in enumerate(outputs):
            expected = md.cross_entropy(model(images(n)), LABELS)
            assert md.cross_entropy(output, LABELS).item() == expected.item()


@pytest.mark.parametrize("after", [2, 4], ids=["recording", "replaying"])
def test_a_bad_label_is_the_same_error_and_moves_no_weight(cuda, after):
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
def test_what_cannot_be_replayed_is_refused_and_nothing_is_lost(cuda, spoil, message):
    trainer = Trainer(lambda step: md.capture(lambda x, y: [step(x, y), spoil(step(x, y), y)][0]))
    trainer.train(2)
    before = trainer.outcome()
    with pytest.raises(md.CaptureError, match=message):
        trainer.train(1)
    for old, new in zip(before, trainer.outcome(), strict=True):
        np.testing.assert_array_equal(new, old)
    assert np.isfinite(trainer.learn(images(0), LABELS).item())


def test_a_step_that_stores_tensors_is_refused(cuda):
    stored = []
    step = md.capture(lambda x: stored.append(x.sum()))
    with pytest.raises(md.CaptureError, match="leaves a new tensor or gradient behind"):
        for number in range(9):
            step(images(number))
    assert [x.item() for x in stored] == [images(n).sum().item() for n in range(3)]


def test_a_step_that_leaves_its_gradients_to_the_caller_is_refused(cuda):
    model = network()
    step = md.capture(lambda x, y: md.cross_entropy(model(x), y).backward())
    with pytest.raises(md.CaptureError, match="gradient behind"):
        for number in range(9):
            step(images(number), LABELS)
            for weight in model.parameters():
                assert weight.grad is not None
                weight.grad = None


def test_a_step_that_changes_an_argument_does_so_and_is_then_refused(cuda):
    step, total = md.capture(lambda total: total.assign(total + 1)), md.Tensor(0.0, device="cuda")
    step(total)
    with pytest.raises(md.CaptureError, match="changes an argument"):
        step(total)
    assert total.item() == 1


def test_a_bad_label_for_one_optimizer_does_not_advance_another(cuda):
    first, second = Trainer(lambda step: step), Trainer(lambda step: step)
    step = md.capture(lambda x, y, z: [first.step(x, y), second.step(x, z)])
    for number in range(4):
        step(images(number), LABELS, LABELS)
    with pytest.raises(ValueError, match="label 3"):
        step(images(0), LABELS, LABELS + 1)
    assert set(first.optimizer.steps) == {4}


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
def test_a_module_is_followed_even_if_it_is_not_called(cuda, wrap):
    module, x = Switch(), images(0)
    step = wrap(module)
    for change in module.train, module.eval, lambda: module.parts["inner"].insert(0, nn.Tanh()):
        change()
        for _ in range(3):
            np.testing.assert_array_equal(step(x), module.flip(x))


def test_a_training_step_and_an_inference_step_take_turns(cuda):
    trainer, calls = Trainer(md.capture), []
    infer = md.capture(lambda x: calls.append(0) or trainer.model[0](x))
    for _ in range(6):
        trainer.train(1)
        with md.no_grad():
            np.testing.assert_array_equal(infer(images(0)), trainer.model[0](images(0)))
    assert trainer.python_calls == 3 and len(calls) == 2


def test_a_step_that_moves_on_to_other_tensors_is_refused(cuda):
    others = iter([images(n) for n in range(3)] * 2)
    step = md.capture(lambda x: x + next(others))
    step(images(0))
    with pytest.raises(md.CaptureError, match="other tensors"):
        step(images(0))


def test_odd_arguments_and_results_are_named(cuda):
    with pytest.raises(TypeError, match="takes a function"):
        md.capture(3)
    with pytest.raises(TypeError, match="inside a dict"):
        md.capture(lambda x, options: x)(images(0), {})
    with pytest.raises(md.CaptureError, match="but no float"):
        md.capture(lambda x: x.sum().item())(images(0))


def test_a_step_too_large_for_a_graph_runs_plainly(cuda, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_MEMORY_FRACTION", 0)
    assert assert_same_as_plain(lambda trainer: trainer.train(6)) == 7


def test_without_exact_reference_counts_a_step_runs_plainly(cuda, monkeypatch):
    monkeypatch.setattr(sharing, "COUNTS_ARE_EXACT", False)
    assert assert_same_as_plain(lambda trainer: trainer.train(6)) == 6


def test_gradients_flow_through_a_call_that_is_part_of_a_larger_graph(cuda):
    double, x = md.capture(lambda x: x * 2), md.Tensor([1.0], requires_grad=True, device="cuda")
    for _ in range(4):
        double(x).backward()
    assert x.grad.item() == 8


def test_on_the_cpu_it_is_the_plain_function():
    calls = []
    step = md.capture(lambda x: calls.append(x) or x.item())
    assert [step(md.Tensor(n)) for n in range(5)] == list(range(5)) and len(calls) == 5


# Through fit

PAIR = normal(22, 5, 5, 2), np.arange(22) % 3


def fitted(model, **options):
    history = md.fit(model, PAIR, validation=PAIR, epochs=3, batch_size=6, **options)
    tensors = [tensor.numpy() for tensor in model.state().values()]
    return [history.loss, history.accuracy, history.val_loss, *tensors]


def test_fit_replays_by_default_with_the_same_result(cuda, replays):
    options = {"schedule": lambda epoch: 0.1 / (1 + epoch), "patience": 5}
    plain = fitted(network(nn.Softmax()), capture=False, **options)
    assert not replays
    for ours, theirs in zip(fitted(network(nn.Softmax()), **options), plain, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert len(replays) == 9  # of 12 steps


@pytest.mark.parametrize("through_fit", [False, True])
def test_a_dropped_graph_gives_its_memory_back(cuda, replays, through_fit):
    model, used = network(), []
    for _ in range(3):
        if through_fit:
            md.fit(model, PAIR, validation=PAIR, batch_size=4)
        else:
            with model.evaluating():
                list(map(md.capture(model), map(images, range(3))))
        gc.collect()
        used.append(cuda.xp.get_default_memory_pool().used_bytes())
    assert len(replays) >= 3
    assert used[0] >= used[1] >= used[2]


def test_a_live_graph_keeps_its_memory(cuda):
    pool, forward = cuda.xp.get_default_memory_pool, md.capture(lambda x: x * 2 + 1)
    gc.collect()
    before = pool().used_bytes()
    for number in range(3):
        forward(images(number))
    gc.collect()
    assert pool().used_bytes() >= before + images(0).size * 4


class Noise(nn.Module):
    def forward(self, x):
        return x + np.random.default_rng().random()


def patched():
    layer = nn.ReLU()
    layer.forward = functools.partial(lambda x, by: x * by, by=2)
    return layer


@pytest.mark.parametrize(
    ("last", "options"),
    [
        (Noise, {}),
        (patched, {}),
        (type("ReLU", (nn.ReLU,), {"__module__": nn.ReLU.__module__}), {}),
        (nn.ReLU, {"loss": functools.wraps(md.cross_entropy)(lambda z, y: md.cross_entropy(z, y))}),
        (nn.ReLU, {"callbacks": [md.training.GradientNorms()]}),
    ],
)
def test_fit_does_not_skip_a_users_code_unasked(cuda, replays, last, options):
    fitted(network(last()), **options)
    assert not replays


def clip(run):
    class Clip(md.training.Callback):
        def after_backward(self, run):
            run.model[0].weight.grad = run.model[0].weight.grad * 0

    run.callbacks.append(Clip())


@pytest.mark.parametrize(
    "change",
    [
        clip,
        lambda run: run.optimizer.params.pop(),
        lambda run: setattr(run, "optimizer", optim.SGD(run.model.parameters())),
        lambda run: run.model.__setitem__(2, patched()),
    ],
)
def test_fit_follows_what_a_callback_changes(cuda, change):
    plain, ours = (fitted(network(), capture=c, callbacks=[change]) for c in (False, None))
    for a, b in zip(ours, plain, strict=True):
        np.testing.assert_array_equal(a, b)


def test_threads_can_share_a_model(cuda):
    model, interval = network(), sys.getswitchinterval()
    expected = md.predict(model, PAIR[0], batch_size=2).outputs
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda _: md.predict(model, PAIR[0], batch_size=2), range(40)))
    finally:
        sys.setswitchinterval(interval)
    for result in results:
        np.testing.assert_array_equal(result.outputs, expected)


def test_fit_can_be_told_to_capture(cuda, replays):
    fitted(network(patched()), capture=True)
    assert replays
    with pytest.raises(md.CaptureError, match="on the CPU"):
        fitted(network(), capture=True, loss=lambda z, y: md.cross_entropy(z, y.numpy()))
    with pytest.raises(ValueError, match="after_backward"):
        fitted(network(), capture=True, callbacks=[md.training.GradientNorms()])


def test_evaluate_and_predict_replay_many_batches(cuda, replays):
    model = network(nn.Softmax())
    whole, pieces = (md.evaluate(model, PAIR, batch_size=size) for size in (22, 3))
    assert len(replays) == 6 and pieces.loss == pytest.approx(whole.loss, rel=1e-6)
    whole, pieces = (md.predict(model, PAIR[0], batch_size=size) for size in (22, 3))
    np.testing.assert_allclose(pieces.probabilities, whole.probabilities, atol=1e-6)
    assert len(replays) == 12


def test_fit_frees_its_graphs_when_it_returns(cuda, monkeypatch):
    alive = weakref.WeakSet()
    monkeypatch.setattr(graphs.CudaGraph, "launch", lambda g: (alive.add(g), g.executable.launch()))
    gc.disable()
    try:
        fitted(network(), callbacks=[lambda run: alive or pytest.fail("nothing was replayed")])
        assert not alive
    finally:
        gc.enable()
