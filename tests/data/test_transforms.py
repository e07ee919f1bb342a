import colorsys
import json

import numpy as np
import pytest
from PIL import Image

from minidl import data
from minidl.data import transforms as T
from minidl.runtime import randomness

NOISE = np.random.default_rng(0).integers(0, 256, (37, 50, 3), np.uint8)


@pytest.mark.parametrize("size", [(11, 16), (64, 53)])
@pytest.mark.parametrize(
    ("resample", "options"),
    [
        ("nearest", {"mode": "nearest-exact"}),
        ("bilinear", {"mode": "bilinear", "antialias": True}),
        ("bilinear_no_antialias", {"mode": "bilinear"}),
    ],
)
def test_resize_agrees_with_pytorch(torch, size, resample, options):
    image = NOISE[:, :49]  # odd sides, so that no centre falls exactly between two pixels
    planes = torch.tensor(image / 255).permute(2, 0, 1)[None]
    expected = torch.nn.functional.interpolate(planes, size, **options)[0].permute(1, 2, 0)
    np.testing.assert_allclose(T.Resize(size, resample)(image / 255), expected, atol=1e-5)
    loaded = data.load_image(Image.fromarray(image), size, resample=resample)
    np.testing.assert_allclose(loaded, expected, atol=1.01 / 255)


def test_bicubic_agrees_with_pytorch_and_stays_between_black_and_white(torch):
    planes = torch.tensor(NOISE / 255).permute(2, 0, 1)[None]
    expected = torch.nn.functional.interpolate(planes, (64, 53), mode="bicubic", antialias=True)
    assert expected.min() < 0
    result = T.Resize((64, 53), "bicubic")(NOISE / 255)
    np.testing.assert_allclose(result, expected[0].permute(1, 2, 0).clip(0, 1), atol=1e-5)


@pytest.mark.parametrize(
    ("width", "height", "crop", "scaled", "corner"),  # the last two are torchvision's
    [
        (320, 263, 0.95, (285, 235), (30, 6)),
        (333, 500, 0.875, (256, 384), (16, 80)),
        (2000, 1700, 0.875, (301, 256), (38, 16)),
        (50, 37, 1, (302, 224), (39, 0)),
    ],
)
def test_a_resize_that_crops_gives_timms_pixels(width, height, crop, scaled, corner):
    pixels = np.resize(NOISE, (height, width, 3))
    whole = Image.fromarray(pixels).resize(scaled, Image.Resampling.BICUBIC)
    expected = np.asarray(whole)[corner[1] :, corner[0] :][:224, :224]
    assert np.array_equal(T.Resize(224, "bicubic", crop=crop)(pixels), expected)
    prepared = data.Preprocessing(224, resample="bicubic", crop=crop)(Image.fromarray(pixels))
    np.testing.assert_allclose(prepared, expected / 255, atol=1e-6)


@pytest.mark.parametrize("resample", ["bicubic", "bilinear_no_antialias"])
@pytest.mark.parametrize("size", [(40, 40), (30, 70), (70, 30)])
@pytest.mark.parametrize("shape", [(60, 90), (90, 60), (60, 5000)])
def test_a_resize_that_crops_keeps_a_central_circle_round(shape, size, resample):
    rows, columns = (np.arange(side) - (side - 1) / 2 for side in shape)
    disc = (np.hypot(rows[:, None], columns) < 9).astype(np.uint8) * 255
    result = data.Preprocessing(size, "L", resample, crop=0.8)(Image.fromarray(disc))
    inside = np.argwhere(result[..., 0] > 0.5)
    np.testing.assert_allclose(inside.mean(0), np.subtract(size, 1) / 2, atol=1.5)
    assert inside[:, 0].std() == pytest.approx(inside[:, 1].std(), rel=0.1)


def test_a_thin_strip_is_not_scaled_up_whole():
    strip = Image.new("RGB", (10**7, 1), "red")  # it would become 2.5 billion pixels wide
    assert (data.Preprocessing(224, crop=0.875)(strip) == [1, 0, 0]).all()


def test_crop_then_normalize():
    steps = [T.CenterCrop((5, 10)), T.Normalize([0.1, 0.2, 0.3], [0.5, 1, 2])]
    result = data.Preprocessing((37, 50), transform=steps)(Image.fromarray(NOISE))
    assert result.dtype == np.float32
    expected = (NOISE[16:21, 20:30] / 255 - [0.1, 0.2, 0.3]) / [0.5, 1, 2]
    np.testing.assert_allclose(result, expected, atol=1e-6)


def test_flip():
    rng = np.random.default_rng(0)
    results = [T.RandomFlip()(NOISE, rng) for _ in range(200)]
    flipped = sum(np.array_equal(result, NOISE[:, ::-1]) for result in results)
    assert 70 < flipped < 130
    assert sum(np.array_equal(result, NOISE) for result in results) == 200 - flipped
    assert np.array_equal(T.RandomFlip(1, vertical=True)(NOISE), NOISE[::-1])


def test_random_crops_keep_to_their_area_and_ratio_and_reach_every_edge():
    grid = np.dstack(np.mgrid[:90, :120]).astype(np.uint8)  # each pixel holds its position
    crop = T.RandomResizedCrop(120, scale=(0.2, 0.5), resample="nearest")
    rng = np.random.default_rng(0)
    corners = np.array([crop(grid, rng)[[0, -1], [0, -1]] for _ in range(300)], int)
    height, width = (corners[:, 1] - corners[:, 0] + 1).T
    area, ratio = height * width / (90 * 120), width / height
    assert [area.min(), area.max()] == pytest.approx([0.2, 0.5], abs=0.02)
    assert [ratio.min(), ratio.max()] == pytest.approx([3 / 4, 4 / 3], abs=0.04)
    assert corners[:, 0].min(0).tolist() == [0, 0] and corners[:, 1].max(0).tolist() == [89, 119]
    assert crop(grid[:1], rng).shape == (120, 120, 2)


@pytest.mark.parametrize(
    ("option", "measure", "low", "high"),
    [
        ("brightness", lambda image: image[0, 0, 1], 100 * 0.75, 100 * 1.25),
        ("contrast", lambda image: image[0, 0, 1] - image[0, 1, 1], 60 * 0.75, 60 * 1.25),
        ("saturation", lambda image: image[0, 0, 1] - image[0, 0, 0], 40 * 0.75, 40 * 1.25),
        ("hue", lambda image: colorsys.rgb_to_hsv(*image[0, 0, :3])[0], 1 / 3 - 0.25, 1 / 3 + 0.25),
    ],
)
def test_colour_jitter_spans_its_strength_and_keeps_alpha(option, measure, low, high):
    image = np.array([[[60, 100, 60, 7], [40, 40, 40, 255]]], np.uint8)
    rng = np.random.default_rng(0)
    results = [T.ColorJitter(**{option: 0.25})(image, rng).astype(float) for _ in range(200)]
    values = [measure(result) for result in results]
    assert [min(values), max(values)] == pytest.approx([low, high], abs=(high - low) / 12)
    assert all(result[0, :, 3].tolist() == [7, 255] for result in results)


def test_random_transforms_follow_the_global_seed():
    def draw(seed):
        randomness.seed(seed)
        return T.RandomResizedCrop(8)(NOISE).tolist()

    assert draw(1) == draw(1) != draw(2)


def test_preprocessing_survives_json():
    steps = [
        T.Resize(12, "nearest", crop=1),
        T.CenterCrop((8, 6)),
        T.Normalize(0.5, np.float32(0.25)),
    ]
    original = data.Preprocessing(
        (20, 30), "L", "bilinear_no_antialias", steps, crop=np.float32(0.5)
    )
    loaded = data.Preprocessing.from_json(json.loads(json.dumps(original.to_json())))
    image = Image.fromarray(NOISE)
    assert loaded == original and loaded.shape == (8, 6, 1)
    assert np.array_equal(loaded(image), original(image))


@pytest.mark.parametrize(
    "change",
    [
        {"size": [10**6, 10**6]},
        {"size": "big"},
        {"mode": ["RGB"]},
        {"resample": "best"},
        {"crop": 0},
        {"crop": 87.5},
        {"crop": 1e-9},
        {"crop": "0.5"},
        {"crop": float("nan")},
        {"surprise": 1},
        {"transform": None},
        {"transform": [7]},
        {"transform": [{"type": "os.system"}]},
        {"transform": [{"type": "RandomFlip"}]},
        {"transform": [{"type": "CenterCrop", "size": 9}]},
        {"transform": [{"type": "Normalize", "mean": [0, 0], "std": 1}]},
        {"transform": [{"type": "Normalize", "mean": 0, "std": 0}]},
        {"transform": [{"type": "Normalize", "mean": float("nan"), "std": 1}]},
        {"transform": [{"type": "Resize", "size": 8}] * 17},
    ],
)
def test_bad_descriptions_are_refused(change):
    with pytest.raises(ValueError, match=r"^bad preprocessing: .*$"):
        data.Preprocessing.from_json(data.Preprocessing(8).to_json() | change)


def test_a_random_step_cannot_travel_with_the_model():
    with pytest.raises(TypeError, match="go in augment"):
        data.Preprocessing(8, transform=T.RandomFlip())


def test_training_alone_cannot_be_normalised(tmp_path):
    (tmp_path / "a").mkdir()
    Image.fromarray(NOISE).save(tmp_path / "a" / "1.png")
    with pytest.raises(ValueError, match="Normalize goes in transform"):
        data.image_folder(tmp_path, 8, augment=[T.RandomFlip(), T.Normalize(0.5, 0.5)])
