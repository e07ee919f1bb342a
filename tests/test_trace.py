"""A traced graph does what its model does, or the trace is refused with the line at fault."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import minidl as md
from minidl import explain, nn, optim
from minidl.graphs.tracing import Tracer
from minidl.nn.graph_functions import FUNCTIONS
from minidl.saving import read_file, write_file
from tests.arrays import assert_close, leaf, normal
from tests.explain.networks import by_hand, jumbled

X = normal(4, 8, 8, 3).astype(np.float32)


@pytest.fixture(autouse=True)
def _reference():
    with md.use_backend("reference"):
        yield


class Down(nn.Module):
    def __init__(self):
        self.conv, self.norm, self.drop = (
            nn.Conv2D(4, 3, padding=1),
            nn.BatchNorm(),
            nn.Dropout(0.3),
        )

    def forward(self, x, *, gain):
        x = md.silu(self.norm(self.conv(x))) * gain
        return md.max_pool2d(self.drop(x) + x, 2), x


class Net(nn.Module):
    """Lists, tuples, keywords, weights of its own, and ops that depend on the mode."""

    def __init__(self):
        self.blocks = [Down(), Down()]
        self.gain = md.Tensor(np.full(4, 0.5), requires_grad=True)
        self.mean, self.var = md.Tensor(np.zeros(4)), md.Tensor(np.ones(4))
        self.head = nn.Sequential(lambda x: np.tanh(x) * [1, 2, 3, 4], nn.Dense(3))

    def forward(self, x):
        x -= 0.5
        x, skip = self.blocks[0](x, gain=self.gain)
        x, _ = self.blocks[1](x, gain=self.gain * 2)
        x = md.batch_norm(x, self.gain, self.gain, self.mean, self.var, training=self.training)
        x = nn.ReLU()(md.upsample2d(x, 4) + skip).mean((1, 2), keepdims=True)
        return self.head(md.dropout(x.reshape(x.shape[0], -1), 0.2, training=self.training))


class Custom(nn.Module):
    def __init__(self, function):
        self.function, self.calls = function, 0
        self.weight = md.Tensor(normal(3), requires_grad=True)

    def forward(self, x):
        return self.function(self, x)


def net():
    md.seed(1)
    return jumbled(Net().build(X.shape[1:]))


def saved_and_loaded(model, folder):
    md.save(model, folder / "model.safetensors")
    return md.load(folder / "model.safetensors")


@pytest.mark.parametrize("by", ["trace", "file", "file of a trace"])
def test_a_graph_trains_exactly_as_its_model_does(device, tmp_path, by):
    graph = net() if by == "file" else md.trace(net(), X)
    graph = graph if by == "trace" else saved_and_loaded(graph, tmp_path)
    models = graph.to(device), net().to(device)
    assert isinstance(graph, nn.Graph)
    for model in models:
        model.blocks[1].norm.freeze()
        md.seed(2)
        md.fit(model, (X, [0, 1, 2, 0]), epochs=3, batch_size=2)
    assert list(graph.named_parameters()) == list(models[1].named_parameters())
    for name, tensor in models[1].state().items():
        assert np.array_equal(graph.state()[name], tensor), name
    for x in X[:1], normal(7, 12, 16, 3):  # any batch, and here any size
        assert np.array_equal(*(model.eval()(x.copy()) for model in models))


def test_each_part_keeps_a_mode_of_its_own():
    models = md.trace(net(), X), net()
    for model in models:
        model.eval().blocks[0].drop.train()
    results = [(md.seed(3), model(X))[1] for model in models]
    assert np.array_equal(*results) and not np.array_equal(results[0], models[0](X))


def test_an_overridden_train_still_holds_its_layers():
    class Held(Net):
        def train(self, training=True):
            super().train(training)
            self.blocks[0].norm.eval()
            return self

    graph = md.trace(Held(), X).train()
    assert [graph[f"blocks.{n}.norm"].training for n in (0, 1)] == [False, True]


def test_tracing_leaves_no_mark(tmp_path):
    def counts(self, x):
        self.calls += 1
        return x * np.random.rand()  # noqa: NPY002

    model = nn.Sequential(net(), Custom(counts), input_shape=X.shape[1:])
    md.seed(0), np.random.seed(0)  # noqa: NPY002
    before = {name: tensor.numpy() for name, tensor in model.state().items()}
    md.save(model, tmp_path / "model.safetensors")
    assert all(np.array_equal(before[name], tensor) for name, tensor in model.state().items())
    assert model[1].calls == 1 and model.training
    first = model(X)
    md.seed(0), np.random.seed(0)  # noqa: NPY002
    assert np.array_equal(first, model(X))


def test_it_explains_under_the_same_names(tmp_path):
    model = by_hand()
    x, graph = normal(1, 12, 14, 3), saved_and_loaded(model, tmp_path)
    ours, theirs = (explain.gradients(each, x) for each in (graph, model))
    assert list(ours) == list(theirs)
    assert all(np.array_equal(ours[name], theirs[name]) for name in ours)


@pytest.mark.accel
@md.use_backend("cpu")
def test_it_fuses():
    layers = nn.Conv2D(4, 3), nn.ReLU(), nn.MaxPool2D(2)
    y = md.trace(nn.Sequential(*layers), X)(X)
    y.numpy()
    assert y.node.op.fused.block.pool


class Cube(md.Function):
    def forward(self, x):
        return x**3

    def backward(self, grad):
        raise NotImplementedError


def count(self):
    self.calls += 1
    return self.calls


def swallow(x):
    try:
        return x * float(x.sum())
    except Exception:
        return x


OUTSIDE, RNG = leaf([1.0]), np.random.default_rng(0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, x: x if x.sum() > 0 else -x, "if x.sum.*reads a tensor's values"),
        (lambda _, x: md.Tensor(x.numpy() * 2), "x.numpy.*reads"),
        (lambda _, x: x * np.sign(x.detach()), "np.sign.*reads"),
        (lambda _, x: x[x > 0], r"x\[x > 0\].*reads"),
        (lambda _, x: swallow(x), r"float\(x.sum.*reads"),
        (lambda m, x: x / m.weight.numpy().max(), "weight.numpy.*reads"),
        (lambda m, x: m.weight.assign(np.ones(3)) or x, "assign.*changes the tensor 'weight'"),
        (lambda _, x: Cube()(x), "Cube.*not among the ops"),
        (lambda _, x: x / len(x), r"x / len\(x\).*batch size"),
        (lambda _, x: x + np.zeros(x.shape), "np.zeros.*batch size"),
        (lambda _, x: md.stack([row * 2 for row in x]), "not the same each time"),
        (lambda _, x: x * 2 if len(x) == 4 else x * 1, "another result on the examples"),
        (lambda _, x: x * 2 if x.shape[0] > 100 else x, "batch size"),
        (lambda _, x: x / max(len(x), 8), "max.*batch size"),
        (lambda _, x: x[: len(x) // 2], "batch size"),
        (lambda _, x: md.concatenate([x[i : i + 64] for i in range(0, len(x), 64)]), "batch size"),
        (lambda m, x: m.freeze() and x * m.weight, "requires_grad `forward` has changed"),
        (lambda _, x: x * (RNG.random() < 2), "random numbers"),
        (lambda m, x: x * count(m), "count.*a counter"),
        (lambda _, x: x + np.random.default_rng().random(3), "default_rng.*random number"),
        (lambda _, x: x * (np.random.rand() < 2), "random numbers"),  # noqa: NPY002
        (lambda m, x: x * (np.random.rand() if m.training else 1), "in training mode"),  # noqa: NPY002
        (lambda _, x: x * OUTSIDE, "OUTSIDE.*does not hold"),
    ],
)
def test_what_steps_cannot_repeat_is_refused(function, message, tmp_path):
    with pytest.raises(md.TraceError, match=message):
        md.trace(Custom(function), X)


def test_a_tensor_that_goes_round_the_arguments_is_refused():
    inner = Custom(lambda m, x: x + m.skip)
    outer = Custom(lambda m, x: setattr(inner, "skip", x * 2) or m.inner(x))
    outer.inner = inner
    with pytest.raises(md.TraceError, match=r"m\.skip.*not an argument"):
        md.trace(outer, X)


def test_a_mode_that_forward_sets_is_refused():
    model = Custom(lambda m, x: m.norm.eval()(x))
    model.norm = nn.BatchNorm()
    with pytest.raises(md.TraceError, match=r"in training mode.*norm\.eval.*has changed"):
        md.trace(model.build(X.shape[1:]).train(), X)


def test_a_part_that_holds_its_owner_is_refused():
    model = Custom(lambda m, x: x)
    model.part = nn.Sequential(model)
    with pytest.raises(md.TraceError, match="held by one of its own parts"):
        md.trace(model, X)


def test_a_model_that_cannot_be_traced_still_loads_into_its_class(tmp_path):
    def make():
        return Custom(lambda m, x: x * m.weight if x.sum() > 0 else x).build((3,))

    with pytest.raises(ValueError, match=r"could not be traced.*into=model"):
        saved_and_loaded(make(), tmp_path)
    assert md.load(tmp_path / "model.safetensors", into=make()).weight.shape == (3,)


def test_a_model_that_was_traced_also_loads_into_its_class(tmp_path):
    md.save(model := net(), tmp_path / "model.safetensors")
    twin = md.load(tmp_path / "model.safetensors", into=Net())
    assert type(twin) is Net and np.array_equal(twin(X), model.eval()(X))


def test_if_only_training_cannot_be_traced_the_file_still_predicts(tmp_path):
    noisy = Custom(lambda m, x: x * (np.random.default_rng().random() if m.training else 2))
    graph = saved_and_loaded(noisy.build((3,)), tmp_path)
    assert graph(np.ones((1, 3))).tolist() == [[2, 2, 2]]
    with pytest.raises(md.TraceError, match="no steps for that mode"):
        graph.train()(np.ones((1, 3)))
    assert "test_trace" not in str(read_file(tmp_path / "model.safetensors")[1])  # nor any path


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: md.flatten(x),
        lambda _, x: x * 2 if x.shape[1] < 100 else x,
        lambda _, x: x * 2 if max(x.shape[1:]) < 100 else x,
        lambda _, x: nn.GlobalAvgPool2D()(x),
        lambda _, x: x * np.ones((8, 1)),
    ],
)
def test_a_size_that_is_baked_in_is_the_only_one(function):
    graph = md.trace(Custom(function), X)
    assert len(graph(X[:1])) == 1
    with pytest.raises(md.ShapeError, match=r"fixed for examples of shape \(8, 8, 3\), not \(16"):
        graph(np.zeros((1, 16, 8, 3)))


def test_same_padding_and_gradients_that_stop_hold_at_any_size():
    def function(m, x):
        with md.no_grad():
            mask = md.sigmoid(x * m.weight)
        x = x * mask + m.weight.detach() * x + m.weight
        return md.conv2d(x, normal(2, 2, 3, 1), stride=4, padding="same")

    model, grads = Custom(function), []
    for each in md.trace(model, X), model:
        (y := each(x := leaf(normal(1, 9, 13, 3)))).sum().backward()
        grads.append([y, x.grad, model.weight.grad])
        optim.SGD(model.parameters()).zero_grad()
    assert all(map(np.array_equal, *grads))


def test_a_head_can_be_replaced():
    graph = md.trace(net(), X)
    graph.classes, graph.head = ["a", "b", "c"], nn.Dense(5)
    assert graph(X).shape == (4, 5) and graph.classes is None
    with pytest.raises(TypeError, match="only a layer"):
        graph["gain"] = nn.ReLU()


def many(m, x):
    """Every function that a step may call."""
    w, b, a = normal(2, 2, 3, 3), m.weight, abs(x) + 0.5
    p, q = md.split(x, [1], axis=2)
    tests = (x < 0) | (x <= b) & ~(x > 1), x >= 0, x == a, x != a
    activations = [f(x) for name, f in nn.activations.ACTIVATIONS.items() if name]
    return (
        *(x + b, 1 - x, x / a, a**b, x**2, a.sqrt(), x.exp(), a.log(), x @ w[0, 0], x.clip(b, 1)),
        *(md.where(tests[0], x, 2), md.maximum(x, b), md.minimum(0, x), *tests, *activations),
        *(getattr(x, name)(1) for name in ("sum", "mean", "max", "min", "std", "argmax")),
        *(x.var((1, 2), ddof=1, keepdims=True), x.detach(), md.flatten(x), x.transpose(0, 3, 1, 2)),
        *(x[..., None, ::-2], x[:, [1, 1], 2], x[..., [True, False, True]], x.to(dtype="float64")),
        *(md.concatenate([q, p], 2), md.pad(x, [(0, 0), (1, 2), (0, 1), (1, 0)], value=2)),
        *(md.pad(x, [(0, 0), (1, 2), (0, 1), (0, 0)], mode="wrap"), md.upsample2d(x, size=5)),
        *(
            md.conv2d(x, w, b, dilation=2, padding=1),
            md.im2col(x, 2, stride=3),
            md.dense(x, w[0, 0]),
        ),
        md.conv_transpose2d(x, w, stride=2, padding=(1, 0), output_padding=(0, 1)),
        *(md.max_pool2d(x, 3, padding="same"), md.avg_pool2d(x, 2), md.leaky_relu(x, 0.3)),
        *(md.layer_norm(x, b, b, eps=0.1), md.group_norm(x, b, b, groups=3), md.log_softmax(x, 1)),
        FUNCTIONS["erf"](x),
        *(md.batch_norm(x, b, b, training=True), md.dropout(x, 0.5, training=True) * 0),
    )


def test_every_function_comes_back_from_a_file(tmp_path):
    model = Custom(many).build(X.shape[1:])
    graph = saved_and_loaded(model, tmp_path)
    assert {step.function for step in graph.program().steps} == set(FUNCTIONS)
    for ours, theirs in zip(graph(X), model(X), strict=True):
        assert ours.dtype == theirs.dtype and ours.requires_grad == theirs.requires_grad
        assert np.array_equal(ours, theirs)


def test_a_flat_trace_has_only_functions():
    model = md.models.resnet18(3, input_shape=(32, 32, 3)).eval()
    graph = Tracer(model, [x := normal(1, 32, 32, 3)], flat=True).graph().eval()
    assert not graph.program().called()
    assert_close(graph(x), model(x))


def test_a_file_of_version_2_with_graphs_opens():
    """Never regenerate this file: it stands for those that people have saved."""
    graph = md.load(Path(__file__).parent / "saving" / "graph_v2.safetensors")
    model = md.load(Path(__file__).parent / "saving" / "graph_v2.safetensors", into=Net())
    for training in False, True:
        results = [(md.seed(0), each.train(training)(X))[1] for each in (graph, model)]
        assert np.array_equal(*results)


def test_a_model_whose_input_is_unknown_says_so(tmp_path):
    with pytest.raises(ValueError, match="shape of its input was unknown"):
        saved_and_loaded(Custom(lambda m, x: x), tmp_path)


def first_step(info):
    return info["modules"][""]["graph"]["programs"]["eval"]["steps"][0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"function": "os.system"}, "unknown function"),
        ({"inputs": [5, 1.0]}, "no value that it has computed"),
        ({"inputs": [0, "nothing"]}, "no layer or tensor 'nothing'"),
        ({"inputs": [0, "head"]}, "a layer for a tensor"),
        ({"inputs": [1.0, 2.0]}, "without a tensor"),
        ({"options": {"out": 1}}, "inconsistent"),
        ({"function": "call", "options": {"module": "gain"}}, "a tensor for a layer"),
        ({"function": "pad", "inputs": [0], "options": {"widths": 10**9}}, "pads by more"),
    ],
)
def test_a_graph_from_a_file_is_checked(tmp_path, change, message):
    md.save(net(), path := tmp_path / "model.safetensors")
    arrays, info = read_file(path)
    first_step(info).update(change)
    write_file(path, arrays, info)
    with pytest.raises(ValueError, match=message):
        md.load(path)


def test_graphs_that_would_run_for_ever_are_refused(tmp_path):
    def twice(m, x):
        return m.inner(m.inner(x))

    model = Custom(twice)
    model.inner = nn.ReLU()
    graph = md.trace(model, X)
    for _ in range(40):
        graph = nn.Graph("Deep", {"inner": graph}, graph._programs)
    with pytest.raises(ValueError, match="more than 100,000 steps"):
        saved_and_loaded(graph, tmp_path)


def test_the_commands_work_without_the_class(cli, tmp_path):
    model = net()
    model.classes, model.preprocessing = ["a", "b", "c"], md.data.Preprocessing(8)
    md.save(model, "model.safetensors")
    Image.new("RGB", (9, 9), "red").save("photo.png")
    for line in "summary model.safetensors", "predict model.safetensors photo.png":
        assert cli(line)[0] == 0
    assert cli("explain model.safetensors photo.png -o page.html")[0] == 0
