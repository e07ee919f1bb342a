"""What `print` shows. A notebook shows `repr`, so that must be as useful."""

import numpy as np

import minidl as md
from minidl import data, nn, optim
from minidl.training import History


class Net(nn.Module):
    def __init__(self, width, noise=None, scale=1.0):
        self.width, self.noise, self.scale = width, noise, scale
        self.gain = md.Tensor(np.ones(width), requires_grad=True)
        self.blocks = [nn.Residual(nn.Sequential(nn.Conv2D(width, 3, padding="same"), nn.ReLU()))]
        self.heads = {"kind": nn.Dense(2, activation="softmax").build((width,))}


def test_any_module_shows_its_settings_and_all_that_it_holds():
    assert repr(Net(4, noise=np.ones(3))).splitlines() == [
        "Net(width=4",
        "  gain: parameter of shape (4,)",
        "  blocks.0: Residual(",
        "    main: Sequential(",
        "      0: Conv2D(filters=4, kernel_size=(3, 3), padding='same')",
        "      1: ReLU()",
        "    )",
        "  )",
        "  heads.kind: Dense(units=2, activation='softmax')",
        ")",
    ]


def test_a_module_that_holds_its_holder_and_one_with_a_repr_of_its_own():
    outer, inner = nn.Module(), nn.Module()
    outer.inner, inner.outer = inner, outer
    inner.own = type("Own", (nn.Module,), {"__repr__": lambda self: "mine"})()
    assert str(outer) == "Module(\n  inner: Module(\n    outer: ...\n    own: mine\n  )\n)"


def test_a_resnet_lists_every_layer():
    text = str(md.models.resnet18(input_shape=(32, 32, 3)))
    assert (text.count("Conv2D("), text.count("BatchNorm()")) == (20, 20)


def test_an_optimizer_shows_its_settings_and_progress():
    w = md.Tensor(np.ones((40, 30)), requires_grad=True)
    optimizer = optim.Adam([w], lr=0.5)
    w.sum().backward()
    optimizer.step()
    settings = "lr=0.5, betas=(0.9, 0.999), eps=1e-08, weight_decay=0"
    assert repr(optimizer) == f"<Adam({settings}): 1,200 weights, at step 1>"


def test_a_history_is_a_table_with_its_middle_left_out():
    history = History(loss=[1 / n for n in range(1, 101)], lr=[0.1] * 100, stopped="bored")
    lines = repr(history).splitlines()
    assert [line.split() for line in lines[:2]] == [["epoch", "loss", "lr"], ["1", "1", "0.1"]]
    assert lines[-2].split() == ["100", "0.01", "0.1"] and lines[-1] == "bored"
    assert len(lines) < 25 and "..." in repr(history)
    assert repr(History()) == "no epochs yet"


def test_a_dataset_shows_its_classes_and_their_sizes():
    x = np.zeros((3, 4, 4, 1))
    pets = data.as_dataset((x, ["cat", "dog\n", "cat"]))
    assert repr(pets).endswith("3 samples of shape (4, 4, 1), 2 classes: 'cat' 2, 'dog\\n' 1>")
    assert repr(data.as_dataset((x, [0.5, 2.5, 1]))).endswith("labels from 0.5 to 2.5>")
    many = data.as_dataset((np.zeros((500, 1)), [f"c{n}" for n in range(500)]))
    assert len(repr(many)) < 200 and "500 classes" in repr(many)
    assert repr(data.batches(pets, 2)) == f"<2 batches of up to 2 from {pets!r}>"


def test_an_evaluation_and_a_prediction_are_short():
    model = nn.Sequential(nn.Dense(2), input_shape=(1,))
    model[0].weight.assign([[1, -1]])
    model.classes, x = ["up", "down"], np.full((500, 1), 9.0)
    assert repr(md.evaluate(model, (x, ["up"] * 500))) == "loss 0.0000, accuracy 1.000"
    lines = repr(md.predict(model, x)).splitlines()
    assert lines[1].split() == ["0", "up", "1.000"] and len(lines) < 25
