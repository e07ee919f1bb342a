import numpy as np
import pytest

import minidl as md
from minidl import data
from tests.training.toys import assert_same, blobs, convnet, passthrough, weights

SCORES = np.array([[3, 1, 0], [0, 2, 1], [0, 2, 1], [-3, -2, -1]], float)
LABELS = np.array([0, 1, 2, 2])
SINGLE = np.array([[-2], [0.3], [0.3], [4]])  # 0.3 is above a logit's threshold, but below 0.5


@pytest.mark.parametrize("activation", [None, "softmax", "sigmoid"])
@pytest.mark.parametrize("labels", [LABELS, LABELS[:, None], LABELS * 1.0, np.eye(3)[LABELS]])
def test_several_outputs(device, activation, labels):
    result = md.evaluate(passthrough(3, activation).to(device), (SCORES, labels), batch_size=3)
    assert result.accuracy == 0.75
    assert result.confusion.tolist() == [[1, 0, 0], [0, 1, 0], [0, 1, 1]]
    if activation != "sigmoid":
        chances = np.exp(SCORES[range(4), LABELS]) / np.exp(SCORES).sum(1)
        assert result.loss == pytest.approx(-np.log(chances).mean())


@pytest.mark.parametrize("activation", [None, "sigmoid"])
@pytest.mark.parametrize("labels", [[0, 0, 1, 1], [[0.0], [0.0], [1.0], [1.0]], list("nnyy")])
def test_one_output(device, activation, labels):
    model = passthrough(1, activation).to(device)
    assert md.evaluate(model, (SINGLE, labels)).confusion.tolist() == [[1, 1], [0, 2]]
    result, second = md.predict(model, SINGLE), 1 / (1 + np.exp(-SINGLE))
    np.testing.assert_allclose(result.probabilities, np.hstack([1 - second, second]), atol=1e-6)
    assert result.labels.tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("x", "y", "loss"),
    [
        (SINGLE, [0.1, 2, 3, 4], None),
        (SINGLE, [1, 2, 3, 4], None),
        (SINGLE, [0, 0, 1, 1], md.mse),
        (SCORES, SCORES.astype(int) + 1, None),
    ],
)
def test_regression(x, y, loss):
    result = md.evaluate(passthrough(x.shape[1]), (x, y), loss=loss)
    assert (result.accuracy, result.confusion) == (None, None)
    assert result.loss == pytest.approx(((x - np.reshape(y, x.shape)) ** 2).mean())


def test_folders_named_by_number_match_a_model_without_names():
    result = md.evaluate(passthrough(3), (SCORES[[0, 3]], ["0", "2"]))
    assert result.confusion.tolist() == [[1, 0, 0], [0, 0, 0], [0, 0, 1]]
    assert [line.split()[-3:] for line in result.table().splitlines()[1:]] == [
        ["0", "1", "0"],
        ["2", "0", "1"],
    ]


def test_a_bad_label_is_named_under_any_loss():
    with pytest.raises(ValueError, match="label -1"):
        md.evaluate(passthrough(3), (SCORES, [0, 1, 2, -1]), loss=lambda out, _: out.mean())


def test_evaluation_mode_is_used_and_then_undone():
    model, (x, y) = convnet(), blobs()
    model[2].eval()
    modes, before = [m.training for m in model.modules()], weights(model)
    loss, outputs = md.evaluate(model, (x, y)).loss, md.predict(model, x).outputs
    assert [m.training for m in model.modules()] == modes
    assert_same(weights(model), before)
    expected = model.eval()(x)
    np.testing.assert_array_equal(outputs, expected.numpy())
    assert loss == pytest.approx(md.cross_entropy(expected, y).item())


@pytest.mark.parametrize("activation", [None, "softmax"])
def test_softmax_is_applied_once(activation):
    model = passthrough(3, activation)
    model.classes = ["a", "b", "c"]
    result = md.predict(model, SCORES, batch_size=3)
    expected = np.exp(SCORES) / np.exp(SCORES).sum(1, keepdims=True)
    np.testing.assert_allclose(result.probabilities, expected, rtol=1e-5)
    assert result.names == ["a", "b", "b", "c"]


def test_kinds_of_input():
    model, (x, y) = convnet(), blobs(3)
    expected = md.predict(model, x).outputs
    for inputs in (x, y), md.Tensor(x), list(x), md.data.as_dataset((x, y)):
        np.testing.assert_array_equal(md.predict(model, inputs).outputs, expected)
    np.testing.assert_allclose(md.predict(model, x[1]).outputs, expected[1:2], atol=1e-6)
    assert x.flags.writeable
    with pytest.raises(ValueError, match="how to prepare a picture"):
        md.predict(model, "photo.png")
    with pytest.raises(ValueError, match="no inputs"):
        md.predict(model, [])


def test_pictures_on_another_scale_than_in_training_are_refused():
    model, (x, y) = convnet(), blobs()
    plain = data.as_dataset((x, y), preprocessing=data.Preprocessing(6, "L"))
    centred = data.Preprocessing(6, "L", transform=data.transforms.Normalize(0.5, 0.5))
    md.fit(model, plain, validation=(x, y))
    for wrong, cause in [
        (data.as_dataset((2 * x - 1, y), preprocessing=centred), "no Normalize"),
        (((255 * x).astype(np.uint8), y), "0..255"),
    ]:
        for use in md.predict, md.evaluate, lambda m, d: md.fit(m, plain, validation=d):
            with pytest.raises(ValueError, match=cause):
                use(model, wrong)
    md.fit(model, (255 * x, y))  # from now on, files cannot be prepared the old way
    assert model.preprocessing is None and len(md.predict(model, 255 * x).labels) == 30


def test_numbers_sorted_as_text_are_not_taken_for_the_model_s_numbers():
    model, x, y = passthrough(12), np.eye(12), np.arange(12)
    with pytest.raises(ValueError, match="sorted as text"):
        md.evaluate(model, (x, y.astype(str)))
    with pytest.raises(ValueError, match="sorted as text"):
        md.fit(model, (x, y), validation=(x, y.astype(str)))
    model.classes = list(range(12))
    assert md.evaluate(model, (x, y.astype(str))).accuracy == 1
    assert md.fit(model, (x, y), validation=(x, y.astype(str))).val_accuracy == [1]


def test_a_loss_by_name_or_a_count_of_classes_is_explained():
    model = convnet()
    with pytest.raises(TypeError, match="loss must be a function"):
        md.fit(model, blobs(), loss="mse")
    model.classes = 3
    with pytest.raises(TypeError, match="holds their names"):
        md.fit(model, blobs())


def test_a_new_head_has_neither_the_old_names_nor_the_old_optimizer():
    model, (x, y) = convnet(), blobs()
    optimizer = md.optim.SGD(model.parameters())
    md.fit(model, (x, np.array(["a", "b", "c"])[y]), optimizer=optimizer)
    model[-1] = md.nn.Dense(3)
    with pytest.raises(ValueError, match="make a new one"):
        md.fit(model, (x, y), optimizer=optimizer)
    md.fit(model, (x, y))
    assert md.predict(model, x).classes == [0, 1, 2]


def test_one_sigmoid_is_not_regressed_onto_labels_1_and_2():
    with pytest.raises(ValueError, match="label 2"):
        md.fit(passthrough(1, "sigmoid"), (SINGLE, [1, 2, 1, 2]))
