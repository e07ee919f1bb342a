import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minidl import data


def numbered(labels):
    """A dataset whose samples are their own positions."""
    return data.as_dataset((np.arange(len(labels))[:, None], labels))


def positions(dataset):
    return dataset.arrays()[0].ravel().astype(int).tolist()


def names(dataset):
    return [dataset.classes[label] for label in dataset.labels]


def test_integer_labels_keep_their_values_and_names_are_sorted():
    assert numbered([7, 2, 7]).labels.tolist() == [7, 2, 7]
    assert numbered([7, 2, 7]).classes is None
    for labels in ["dog", "cat", "dog"], np.array(["dog", "cat", "dog"], object):
        assert numbered(labels).classes == ["cat", "dog"]
        assert numbered(labels).labels.tolist() == [1, 0, 1]


def test_a_dataset_is_apart_from_the_arrays_that_go_in_and_come_out():
    x, y = np.ones((2, 3), np.float32), np.array([0, 1])
    dataset = data.as_dataset((x, y))
    for array in x, y, *dataset.arrays(), dataset[0][0]:
        array[...] = 9
    assert [(sample.tolist(), label) for sample, label in dataset] == [([1] * 3, 0), ([1] * 3, 1)]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.zeros((4, 2)), "pair"),
        ((np.zeros((4, 2)), [0, 1]), "2 labels"),
        ((np.zeros((2, 2)), ["a", None]), "missing"),
        ((np.zeros((2, 2)), None), "labels must be"),
    ],
)
def test_bad_pairs(given, message):
    with pytest.raises((ValueError, TypeError), match=message):
        data.as_dataset(given)


def test_subset():
    dataset = numbered(list("abcab"))
    assert positions(dataset.subset([4, 0, -2])) == [4, 0, 3]
    assert positions(dataset.subset(dataset.labels == 1)) == [1, 4]
    assert positions(dataset.subset(slice(3, None))) == positions(dataset.subset(range(3, 5)))
    assert dataset.subset([]).classes == ["a", "b", "c"]
    with pytest.raises(ValueError, match="index 5"):
        dataset.subset([5])


def test_classes_are_matched_by_name():
    dataset = numbered(["c", "a"])
    assert dataset.with_classes(["a", "b", "c"]).labels.tolist() == [2, 0]
    assert dataset.labels.tolist() == [1, 0]
    assert dataset.subset([0]).with_classes(["c"]).labels.tolist() == [0]
    with pytest.raises(ValueError, match="unknown class 'c': the classes are 'a', 'b'"):
        dataset.with_classes(["a", "b"])
    with pytest.raises(ValueError, match="label 5"):
        numbered([0, 5]).with_classes(["a", "b"])
    one_hot = data.as_dataset((np.zeros((2, 1)), np.eye(2)), classes=["c", "a"])
    assert one_hot.with_classes(["a", "b", "c"]).labels.tolist() == [[0, 0, 1], [1, 0, 0]]


def test_concatenate():
    joined = data.concatenate(numbered(["c", "a"]), numbered(["b"]))
    assert (names(joined), positions(joined)) == (["c", "a", "b"], [0, 1, 0])
    assert data.concatenate([numbered([9]), numbered([4])]).labels.tolist() == [9, 4]
    with pytest.raises(ValueError, match="kinds of label"):
        data.concatenate(numbered(["a"]), numbered([0]))
    with pytest.raises(ValueError, match="different shapes"):
        data.concatenate(numbered([0]), (np.zeros((1, 2)), [0]))


@pytest.mark.parametrize("encode", [lambda y: y, lambda y: np.eye(4)[y], lambda y: y * 1.0])
def test_a_split_of_sorted_data_has_every_class_on_both_sides(encode):
    classes = np.repeat(range(4), 40)
    train, valid = data.split(numbered(encode(classes)), 0.2)
    assert np.bincount(classes[positions(train)]).tolist() == [32] * 4
    assert np.bincount(classes[positions(valid)]).tolist() == [8] * 4


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(1, 30), min_size=2, max_size=6), st.floats(0.01, 0.99))
def test_a_split_shares_out_each_class(counts, fraction):
    labels = np.repeat(range(len(counts)), counts)
    train, valid = data.split(numbered(labels), fraction)
    assert len(train) and len(valid)
    assert sorted(positions(train) + positions(valid)) == list(range(len(labels)))
    for label, count in enumerate(counts):
        held = (valid.labels == label).sum()
        assert abs(held - count * fraction) <= 1
        assert count == 1 or 0 < held < count


def test_a_split_follows_its_seed_and_takes_regression_targets():
    dataset = numbered(np.linspace(0, 1, 50))
    first, again, other = (positions(data.split(dataset, seed=s)[1]) for s in (0, 0, 1))
    assert first == again != other and len(first) == 10
    with pytest.raises(ValueError, match="between 0 and 1"):
        data.split(dataset, 20)
