import gc
import multiprocessing
import threading
import time
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from minidl import data
from minidl.data import transforms as T
from minidl.runtime import randomness

PAIR = np.arange(10.0)[:, None], np.arange(10)


@pytest.fixture
def folder(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(10):
        (tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        image = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8))
        image.save(tmp_path / "ab"[index % 2] / f"{index}.png")
    return tmp_path


def inputs(batches):
    return np.concatenate([x.numpy() for x, _ in list(batches)])


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_pass_gives_each_sample_once_with_its_label(shuffle):
    loader = data.batches(PAIR, 4, shuffle=shuffle, seed=0)
    pairs = list(loader)
    assert len(loader) == 3 and [x.shape[0] for x, _ in pairs] == [4, 4, 2]
    x, y = (np.concatenate([tensor.numpy().ravel() for tensor in side]) for side in zip(*pairs))
    assert (x.dtype, y.dtype) == (np.float32, np.int64)
    assert x.tolist() == y.tolist() and sorted(y) == list(range(10))
    assert (y.tolist() != sorted(y)) == shuffle


def test_a_seed_repeats_a_series_of_different_passes():
    first, second = (data.batches(PAIR, 3, shuffle=True, seed=5) for _ in range(2))
    passes = [inputs(loader).tolist() for loader in (first, first, second, second)]
    assert passes[:2] == passes[2:] and passes[0] != passes[1]


@pytest.mark.parametrize(
    ("options", "keys"),
    [({}, 0), ({"shuffle": True}, 1), ({"augment": True}, 1), ({"shuffle": True, "seed": 0}, 0)],
)
def test_a_pass_draws_one_key_if_it_is_random(folder, options, keys):
    randomness.seed(0)
    expected = [randomness.new_key(), randomness.new_key()][keys]
    randomness.seed(0)
    inputs(data.batches(data.image_folder(folder, 8, augment=T.RandomFlip()), 3, **options))
    assert randomness.new_key() == expected


def test_full_batches_share_the_dataset_and_cannot_change_it():
    dataset = data.as_dataset(PAIR)
    ((x, _),) = data.batches(dataset, 10)
    assert np.shares_memory(x.numpy(), dataset.x)
    x.assign(np.zeros((10, 1)))
    assert dataset.x.tolist() == PAIR[0].tolist()


def test_only_training_is_augmented(folder):
    dataset = data.image_folder(folder, 8, augment=lambda image, rng: 0 * image)
    train, valid = data.split(dataset, 0.2)
    assert not inputs(data.batches(train, 3, shuffle=True)).any()
    assert np.array_equal(inputs(data.batches(train, 3)), train.arrays()[0])
    assert inputs(data.batches(train, 3, shuffle=True, augment=False)).any()
    assert np.array_equal(inputs(data.batches(valid, 3, augment=True)), valid.arrays()[0])
    joined = inputs(data.batches(data.concatenate(train, valid), 3, augment=True))
    assert [bool(image.any()) for image in joined] == [False] * 8 + [True] * 2


def test_augmentation_depends_on_neither_timing_nor_batch_size(folder):
    delays = np.random.default_rng(0).random(40).tolist()

    def dawdle(image, rng):
        time.sleep(delays.pop() / 300)
        return image

    dataset = data.image_folder(folder, 8, augment=[dawdle, T.RandomResizedCrop(8)])
    first, second, other = (
        inputs(data.batches(dataset, size, augment=True, seed=seed))
        for size, seed in ((10, 0), (3, 0), (3, 1))
    )
    assert np.array_equal(first, second) and not np.array_equal(first, other)


def test_augmentation_that_starts_with_a_resize_starts_from_the_file(folder):
    dataset = data.image_folder(folder, 2, augment=[T.Resize(8), T.CenterCrop(2)])
    expected = [data.load_image(path)[3:5, 3:5] for path in dataset.paths]
    assert np.array_equal(inputs(data.batches(dataset, 4, augment=True)), expected)
    with pytest.raises(ValueError, match=r"shape \(4, 4, 3\), but prediction will give \(8, 8"):
        inputs(data.batches(data.image_folder(folder, 8, augment=T.Resize(4)), 4, shuffle=True))


def test_the_next_batch_is_read_ahead_and_an_abandoned_loop_leaves_no_thread(folder):
    seen = threading.Semaphore(0)

    def slow(image, rng):
        seen.release()
        time.sleep(0.02)
        return image

    before = set(threading.enumerate())
    for _ in data.batches(data.image_folder(folder, 8, augment=slow), 5, augment=True):
        assert all(seen.acquire(timeout=120) for _ in range(6))
        break
    assert set(threading.enumerate()) <= before


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_finishes_a_pass_that_its_parent_began(folder):
    def slow(image, rng):
        time.sleep(0.05)
        return image

    dataset = data.image_folder(folder, 8, augment=slow)
    expected = dataset.arrays()[0][4:]
    started = iter(data.batches(dataset, 4, augment=True))
    next(started)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(inputs(started), expected), daemon=True
    )
    child.start()
    child.join(300)
    assert child.exitcode == 0 and np.array_equal(inputs(started), expected)


def test_memory_follows_the_budget_and_not_the_folder(folder):
    dataset = data.image_folder(folder, 300, memory=600_000)
    large = data.concatenate([dataset] * 20)  # 216 MB as floats
    list(data.batches(dataset.subset([0]), 1))  # so that imports are not counted
    gc.collect()
    tracemalloc.start()
    count = sum(x.shape[0] for x, _ in data.batches(large, 2, shuffle=True))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 200 and peak < 16e6


def test_empty_data_and_bad_batch_sizes(folder):
    assert list(data.batches(data.image_folder(folder, 8).subset([]), 4)) == []
    for size in 0, -1, 2.5:
        with pytest.raises(ValueError, match="batch_size"):
            data.batches(PAIR, size)
