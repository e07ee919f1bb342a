"""Groups, warm-up and clipping in `fit`."""

import numpy as np
import pytest

import minidl as md
from minidl import nn, optim
from tests.arrays import assert_close, normal
from tests.training.toys import assert_same, blobs, convnet, weights


def grouped(model):
    groups = [
        {"params": model[:3].parameters(), "lr": 0.002, "weight_decay": 0},
        {"params": model[-1].parameters()},
    ]
    return optim.AdamW(groups, lr=0.02, weight_decay=0.1)


def train(model, optimizer, epochs, **options):
    options |= {"schedule": md.training.cosine(0.02, 4, warmup=1), "clip_norm": 0.5}
    return md.fit(model, blobs(), optimizer=optimizer, epochs=epochs, batch_size=10, **options)


def test_the_whole_recipe_matches_pytorch(device, torch):
    x, y = normal(12, 5).astype(np.float32) * 3, np.arange(12) % 3
    model = nn.Sequential(nn.Dense(4, activation="tanh"), nn.Dense(3), input_shape=(5,))
    twins = [torch.tensor(w.numpy(), requires_grad=True) for w in model.parameters()]
    ours, theirs = (
        kind([{"params": w[:2], "lr": 0.01}, {"params": w[2:]}], lr=0.1, weight_decay=0.2)
        for kind, w in [(optim.AdamW, model.parameters()), (torch.optim.AdamW, twins)]
    )
    schedule = md.training.cosine(0.1, 6, warmup=2)
    options = {"optimizer": ours, "schedule": schedule, "clip_norm": 0.7, "shuffle": False}
    history = md.fit(model.to(device), (x, y), epochs=6, batch_size=4, **options)

    schedulers, rates = torch.optim.lr_scheduler, []
    parts = (
        schedulers.LinearLR(theirs, 1 / 3, total_iters=2),
        schedulers.CosineAnnealingLR(theirs, 4),
    )
    scheduler = schedulers.SequentialLR(theirs, parts, [2])
    for _ in range(6):
        rates.append(theirs.param_groups[1]["lr"])
        for inputs, labels in zip(torch.tensor(x).split(4), torch.tensor(y).split(4)):
            theirs.zero_grad()
            scores = (inputs @ twins[0] + twins[1]).tanh() @ twins[2] + twins[3]
            torch.nn.functional.cross_entropy(scores, labels).backward()
            torch.nn.utils.clip_grad_norm_(twins, 0.7)
            theirs.step()
        scheduler.step()
    assert_close(history.lr, rates)
    for weight, twin in zip(model.parameters(), twins):
        assert_close(weight, twin.detach().numpy())


def test_groups_resume_exactly(tmp_path):
    whole, options = convnet(), {"checkpoint": tmp_path / "run.safetensors", "resume": True}
    train(whole, grouped(whole), 4)
    for epochs in 2, 4:
        model = convnet()
        train(model, grouped(model), epochs, **options)
    assert_same(weights(model), weights(whole))


def test_weights_of_one_shape_cannot_swap_their_state_on_resuming(tmp_path):
    model = nn.Sequential(nn.Dense(3), nn.Dense(3), input_shape=(3,))
    groups = [{"params": layer.parameters()} for layer in model]
    pair, options = (np.eye(3), [0, 1, 2]), {"checkpoint": tmp_path / "run", "resume": True}
    md.fit(model, pair, optimizer=optim.Adam(groups), **options)
    with pytest.raises(ValueError, match="another order"):
        md.fit(model, pair, optimizer=optim.Adam(groups[::-1]), epochs=2, **options)


@pytest.mark.accel
def test_groups_and_clipping_are_replayed(cuda, replays):
    """A recording would refuse a step that waits for the GPU."""
    plain, replayed = (convnet().to("cuda") for _ in range(2))
    for model, capture in (plain, False), (replayed, None):
        md.seed(0)
        train(model, grouped(model), 4, capture=capture)
    assert len(replays) == 10
    assert_same(weights(replayed), weights(plain))


def test_a_schedule_for_one_groups_rate_does_not_multiply_them_all():
    model = convnet()
    groups = [{"params": model[0].parameters(), "lr": 0.002}]
    optimizer = optim.Adam([*groups, {"params": model[-1].parameters(), "lr": 0.02}])
    with pytest.raises(ValueError, match=r"20 times what it says: give the optimizer lr=0\.02"):
        train(model, optimizer, 4)


@pytest.mark.parametrize(
    "attempt, message",
    [
        (lambda: md.fit(convnet(), blobs(), clip_norm=0), "clip_norm must be a number above 0"),
        (lambda: md.fit(convnet(), blobs(), clip_norm=True), "clip_norm"),
        (lambda: md.training.cosine(0.1, 5, warmup=500), "warmup counts epochs"),
        (lambda: md.training.cosine(0.1, 5, warmup=0.1), "whole number"),
    ],
)
def test_bad_settings_are_named(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()
