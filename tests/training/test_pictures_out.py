"""Segmentation and autoencoders: tasks whose outputs are pictures."""

from functools import partial

import numpy as np
import pytest
from PIL import Image

import minidl as md
from minidl import data, nn, optim, plots
from minidl.data import transforms
from minidl.training import evaluation
from tests.arrays import assert_close, normal
from tests.training.toys import assert_same, blobs, convnet, weights

NAMES = ["sky", "tree", "road"]


def scenes(classes=3, ignored=255):
    """A channel for each class, which is brighter at that class's pixels. One has no labels."""
    rng = np.random.default_rng(0)
    masks = rng.integers(classes, size=(10, 4, 5))
    x = np.eye(classes)[masks] + rng.normal(0, 0.4, (10, 4, 5, classes))
    masks[rng.random(masks.shape) < np.linspace(0, 1, 10)[:, None, None]] = ignored
    return x, masks


def per_pixel(outputs=3, activation=None):
    md.seed(0)
    return nn.Sequential(nn.Conv2D(outputs, 1, activation=activation))


def overlaps(guess, masks, classes, ignored):
    """By sets of pixels, with no confusion table."""
    places = [place for place in np.ndindex(masks.shape) if masks[place] != ignored]
    sets = [[{p for p in places if m[p] == n} for m in (guess, masks)] for n in classes]
    return [len(a & b) / len(a | b) for a, b in sets], np.mean(
        [guess[p] == masks[p] for p in places]
    )


@pytest.mark.parametrize(
    "outputs, activation, classes, ignored",
    [(3, None, 3, 255), (3, "softmax", 3, -1), (3, "sigmoid", 3, 255), (1, None, 2, 255)],
)
def test_masks_with_an_ignored_label(outputs, activation, classes, ignored, monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_UNREAD", 50)
    x, masks = pair = scenes(classes, ignored)
    model = per_pixel(outputs, activation).build(x.shape[1:])
    options = {"optimizer": optim.Adam(model.parameters(), 0.05), "epochs": 8, "batch_size": 1}
    history = md.fit(model, pair, validation=pair, ignore_index=ignored, **options)
    result, guess = md.evaluate(model, pair, batch_size=3), md.predict(model, x)
    assert model.task == "segmentation" and guess.probabilities.shape == (10, 4, 5, classes)
    iou, accuracy = overlaps(guess.labels, masks, range(classes), ignored)
    assert_close([*result.iou, result.mean_iou, result.accuracy], [*iou, np.mean(iou), accuracy])
    assert accuracy > 0.85 and f"mean IoU {np.mean(iou):.3f}" in str(result)
    assert history.val_mean_iou[-1] == result.mean_iou and len(history.mean_iou) == 8
    assert history.val_loss[-1] == pytest.approx(result.loss)  # whatever the batch size
    assert guess.tags[0] == list(range(classes))


def test_classes_that_are_ignored_or_absent_have_no_iou():
    x, masks = scenes(ignored=0)
    model = nn.Sequential(nn.Conv2D(4, 1, init=lambda shape, _: np.eye(3, 4).reshape(shape)))
    model.build(x.shape[1:])[0].bias.assign([0, 0, 0, -9])
    result = md.evaluate(model, (x, masks), ignore_index=0)
    iou, _ = overlaps(x.argmax(-1), masks, [1, 2], 0)
    assert_close(result.iou, [np.nan, *iou, np.nan])
    assert result.mean_iou == pytest.approx(np.mean(iou))


def test_a_weighted_loss_over_many_batches_is_pytorchs_over_all(torch):
    (x, masks), model = scenes(), per_pixel()
    options = {"ignore_index": 255, "label_smoothing": 0.1}
    loss = partial(md.cross_entropy, weight=[0.2, 1, 5], **options)
    result = md.evaluate(model, (x, masks), loss=loss, batch_size=3)
    scores, weight = torch.tensor(model(x).numpy()).movedim(-1, 1), torch.tensor([0.2, 1, 5])
    expected = torch.nn.functional.cross_entropy(scores, torch.tensor(masks), weight, **options)
    assert result.loss == pytest.approx(expected.item())


def test_every_way_to_name_the_ignored_label_trains_alike():
    own = partial(md.cross_entropy, ignore_index=255)
    ways = [{"loss": own}, {"loss": lambda z, y: own(z, y), "ignore_index": 255}]
    expected = md.fit(per_pixel(), scenes(), ignore_index=255)
    assert all(md.fit(per_pixel(), scenes(), **way) == expected for way in ways)


@pytest.mark.accel
def test_a_loss_with_options_is_replayed_and_sees_new_weights(cuda, replays):
    results = []
    for capture in False, None:
        model, weight = per_pixel().to("cuda"), [1, 2, 3]
        options = {"loss": partial(md.cross_entropy, weight=weight), "capture": capture}
        options["callbacks"] = [lambda run, weight=weight: weight.reverse()]
        md.fit(model, scenes(), ignore_index=255, epochs=2, batch_size=2, **options)
        results.append(weights(model))
    assert len(replays) == 8
    assert_same(*results)


def test_named_classes_survive_a_split_a_file_and_another_order(tmp_path):
    x, masks = scenes()
    train, valid = data.split(data.as_dataset((x, masks), classes=NAMES), 0.3)
    md.fit(model := per_pixel(), train, validation=valid, ignore_index=255)
    md.save(model, tmp_path / "model.safetensors")
    loaded = md.load(tmp_path / "model.safetensors")
    assert (loaded.task, loaded.classes, loaded.ignore_index) == ("segmentation", NAMES, 255)
    backwards = valid.with_classes(NAMES[::-1])
    assert (backwards.labels == np.where(valid.labels == 255, 255, 2 - valid.labels)).all()
    assert_close(md.evaluate(loaded, backwards).confusion, md.evaluate(model, valid).confusion)
    assert np.shape(md.predict(loaded, x).names) == masks.shape


def test_a_classifier_can_leave_out_samples():
    (x, y), model = blobs(), convnet()
    model.classes, some = NAMES, np.where(np.arange(30) < 20, y, -1)
    md.fit(model, (x, some), validation=(x, some), ignore_index=-1)
    result, expected = md.evaluate(model, (x, some)), md.evaluate(model, (x[:20], y[:20]))
    assert result.loss == pytest.approx(expected.loss) and result.accuracy == expected.accuracy
    assert result.mean_iou is None


@pytest.mark.parametrize(
    "outputs, change, options, message",
    [
        (3, lambda m: m, {}, "label 255 is not one of the 3 classes.*ignore_index=255"),
        (3, lambda m: m % 255, {"validation": scenes()}, "ignore_index=255"),
        (1, lambda m: (m == 1) * 255, {}, "divide them by 255"),
        (3, lambda m: m * 0 + 255, {"ignore_index": 255}, "every label is 255"),
        (3, lambda m: np.eye(3)[m % 255], {"ignore_index": 255}, "needs class numbers"),
        (1, lambda m: m / 7, {"ignore_index": 255}, "needs class numbers"),
        (
            3,
            lambda m: m,
            {"ignore_index": 1, "loss": partial(md.cross_entropy, ignore_index=2)},
            "2",
        ),
    ],
)
def test_mistakes_are_named(outputs, change, options, message):
    x, masks = scenes()
    with pytest.raises(ValueError, match=message):
        md.fit(per_pixel(outputs), (x, change(masks)), **options)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("loss", [None, md.mae, md.binary_cross_entropy])
def test_an_autoencoder_is_a_regression(channels, loss):
    x, model = np.random.default_rng(0).random((8, 4, 4, channels)), per_pixel(channels, "sigmoid")
    history = md.fit(model, (x, x), validation=(x, x), loss=loss, epochs=2)
    assert model.task == "regression" and not history.accuracy and not history.mean_iou
    assert history.val_loss[1] < history.val_loss[0]
    outputs = md.predict(model, x).outputs
    assert md.evaluate(model, (x, x)).loss == pytest.approx(np.mean((outputs - x) ** 2))


def noise(image, rng):
    return image / 255 + rng.normal(0, 0.1, image.shape)


class Shifted(data.Dataset):
    augmented = True

    def read(self, index, out, rng=None):
        out[...] = np.roll(np.eye(8), rng.integers(8) if rng else 0)[..., None]


@pytest.mark.parametrize("shape", [(8, 8), (8, 8, 1), (4, 4), (64,)])
def test_augmentation_never_moves_a_picture_away_from_its_mask(tmp_path, shape, monkeypatch):
    Image.fromarray(np.eye(8, dtype=np.uint8)).save(path := tmp_path / "a.png")
    labels = np.zeros((2, *shape), int)
    pictures = partial(data.ImageDataset, [path] * 2, labels, data.Preprocessing(8, "L"))
    flipped = pictures(augment=[transforms.ColorJitter(0.2), transforms.RandomFlip()])
    joined = data.concatenate(pictures(), flipped)
    for moving in flipped, joined, pictures(augment=noise), Shifted((8, 8, 1), labels):
        with pytest.raises(ValueError, match="may move a picture"):
            md.fit(per_pixel(), moving)
        with pytest.raises(ValueError, match="may move a picture"):
            data.batches(moving, 2, shuffle=True)
        assert len(list(data.batches(moving, len(moving)))) == 1
    monkeypatch.setattr(noise, "moves_pixels", False, raising=False)
    still = pictures(augment=[transforms.ColorJitter(0.2), noise])
    assert next(iter(data.batches(still, 2, shuffle=True)))[0].numpy().std() > 0.05


def drawn(figure):
    return [axes.images[0].get_array() for axes in figure.axes]


def test_masks_are_drawn_with_one_colour_for_each_label():
    x, masks = scenes()
    guess = x.argmax(-1)
    figure = plots.side_by_side(x, guess, masks[..., None], classes=NAMES, count=4)
    labels, colours = np.r_[guess[:4], masks[:4]].ravel(), np.reshape(drawn(figure)[4:], (-1, 3))
    assert len(np.unique(np.c_[labels, colours], axis=0)) == len(np.unique(colours, axis=0)) == 4
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [*NAMES, "ignored"]
    assert figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="a class number for each pixel"):
        plots.side_by_side(x, x, classes=NAMES)
    with pytest.raises(ValueError, match=r"outputs \(3, 4, 5\)"):
        plots.side_by_side(x, guess[:3])


def test_outputs_are_drawn_on_the_scale_of_their_targets():
    outputs, targets = normal(2, 4, 4), np.random.default_rng(0).random((2, 4, 4))
    figure = plots.side_by_side(targets, outputs, targets)
    assert_close(drawn(figure)[2:], [*outputs.clip(0, 1), *targets])
    assert [axes.get_ylabel() for axes in figure.axes[::2]] == ["input", "output", "target"]
