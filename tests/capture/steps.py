"""A small training step, and the check that capturing it changes nothing."""

import numpy as np

import minidl as md
from minidl import nn, optim

LABELS = np.arange(6) % 3
device = "cpu"  # the fixtures in conftest.py set it


def images(number, batch=6):
    values = np.random.default_rng(number).standard_normal((batch, 5, 5, 2))
    return md.Tensor(values, device=device)


def network(*last):
    md.seed(0)
    layers = nn.Conv2D(4, 3), nn.BatchNorm(), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2), nn.Dense(3)
    return nn.Sequential(*layers, *last, input_shape=(5, 5, 2)).to(device)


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
