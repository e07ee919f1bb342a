import json

import numpy as np
import pytest
from PIL import Image

import minidl as md
from minidl import data, explain, nn, optim
from minidl.data.transforms import Normalize
from tests.arrays import assert_close, leaf, normal
from tests.cli.samples import make_folder, make_table
from tests.training.toys import blobs, convnet, passthrough

TAGS = np.array([[1, 1, 0], [0, 1, 1], [1, 0, 0], [0, 0, 0]])


def fitted(x, y, outputs, epochs=150, **options):
    model = nn.Sequential(nn.Flatten(), nn.Dense(outputs))
    adam = optim.Adam(model.build(np.shape(x)[1:]).parameters(), 0.2)
    return model, md.fit(model, (x, y), optimizer=adam, epochs=epochs, **options)


def reloaded(model, folder, **options):
    md.save(model, folder / "model", **options)
    return md.load(folder / "model")


def test_logits_fitted_to_several_labels_are_predicted_one_by_one(tmp_path):
    model, _ = fitted(np.eye(4), TAGS, 3)
    for network in model, reloaded(model, tmp_path):
        result = md.predict(network, np.eye(4))
        assert_close(result.probabilities, TAGS, 0.02)
        assert result.tags == [[0, 1], [1, 2], [0], []]


def test_the_task_is_not_guessed_again_from_a_few_labels():
    model, _ = fitted(np.eye(4), TAGS, 3, epochs=3)
    one_hot = np.eye(4)[2:3], TAGS[2:3]
    result = md.evaluate(model, one_hot)
    assert result.accuracy is None
    assert_close(result.loss, md.binary_cross_entropy(model(one_hot[0]), one_hot[1]))
    md.fit(model, one_hot)
    assert model.task == "multilabel"
    with pytest.raises(ValueError, match="task is multilabel"):
        md.evaluate(model, (np.eye(4), [0, 1, 2, 0]))
    ages, _ = fitted(np.eye(4), [0, 1, 30, 70], 1, epochs=3)
    assert md.evaluate(ages, (np.eye(4)[:2], [0, 1])).accuracy is None
    ages[-1] = nn.Dense(1)
    assert ages.task is None


def test_training_on_other_labels_or_a_new_head_teaches_another_task():
    model, _ = fitted(np.eye(4), [1, 2, 1, 2], 1, epochs=1)
    for labels, task in ([0, 1, 0, 1], "classification"), ([0.1, 0.8, 0.3, 0.4], "regression"):
        md.fit(model, (np.eye(4), labels))
        assert model.task == task
    model, _ = fitted(np.eye(4), TAGS, 3, epochs=1)
    model.layers[-1] = nn.Dense(3)
    md.fit(model, (np.eye(4), np.eye(3)[[0, 1, 2, 0]]))
    assert model.task == "classification"


def test_a_hinge_loss_is_no_regression():
    model, _ = fitted(np.eye(2), [-1, 1], 1, 20, loss=lambda out, y: md.relu(1 - out * y).mean())
    assert md.predict(model, np.eye(2)).labels.tolist() == [0, 1]


def test_a_gate_on_the_input_does_not_make_a_classifier():
    class Gated(nn.Module):
        def __init__(self):
            self.gate = nn.Dense(4, activation="sigmoid")

        def forward(self, x):
            return (self.gate(x) * x).sum(1, keepdims=True)

    x, model = np.random.default_rng(0).random((20, 4)), Gated()
    md.fit(model, (x, x.sum(1)))
    assert model.task == "regression"


def test_one_class_learnt_with_the_binary_loss_has_sigmoids_and_an_accuracy():
    model, history = fitted(np.eye(3), np.eye(3), 3, epochs=5, loss=md.binary_cross_entropy)
    assert_close(md.predict(model, np.eye(3)).probabilities, md.sigmoid(model(np.eye(3))))
    assert history.accuracy[-1] == md.evaluate(model, (np.eye(3), [0, 1, 2])).accuracy == 1


def test_after_a_loop_of_one_s_own_the_dataset_says_the_task(tmp_path):
    model = reloaded(passthrough(3), tmp_path, like=(normal(4, 3), TAGS))
    assert_close(md.predict(model, [[9, 9, -9]]).probabilities, [[1, 1, 0]], 1e-3)
    assert reloaded(passthrough(1), tmp_path, like=(normal(3, 1), [7, 30, 61])).task == "regression"
    model.task = "multi-label"
    with pytest.raises(ValueError, match=r"one of .*multilabel"):
        md.predict(model, [[9, 9, -9]])


@pytest.mark.parametrize("high", [0.93, 0.94, 0.95])
def test_smoothed_rows_are_classes_however_they_were_rounded(high):
    rows = np.where(np.eye(3), high, 0.03)
    model, history = fitted(np.eye(3), rows, 3)
    assert history.accuracy[-1] == 1
    assert_close(md.predict(model, np.eye(3)).probabilities, rows, 0.02)
    assert md.gradcheck(lambda z: md.cross_entropy(z, rows), leaf(normal(3, 3)))


def test_other_rows_that_sum_to_1_ask_for_a_loss(tmp_path):
    rows, options = [[0.5, 0.5], [0.2, 0.8], [0.49, 0.52]], {"checkpoint": tmp_path / "run"}
    with pytest.raises(ValueError, match=r"pass loss=md\.cross_entropy, or"):
        fitted(np.eye(3), rows, 2)
    model, _ = fitted(np.eye(3), rows, 2, 1, loss=md.cross_entropy)
    assert md.fit(model, (np.eye(3), rows)).accuracy
    smoothed = np.where(np.eye(3), 0.9, 0.05)
    fitted(np.eye(3), smoothed, 3, 1, loss=md.mse, **options)
    with pytest.raises(ValueError, match="pass the loss it had"):
        fitted(np.eye(3), smoothed, 3, 2, resume=True, **options)


def test_smoothed_tags_ask_for_a_loss():
    with pytest.raises(ValueError, match="pass loss="):
        fitted(np.eye(4), 0.1 + 0.8 * TAGS, 3)
    assert fitted(np.eye(4), 0.1 + 0.8 * TAGS, 3, 1, loss=md.mse)[0].task == "regression"


@pytest.fixture
def shades(tmp_path):
    """Three grey pictures, as a dataset with these labels."""
    paths = [tmp_path / f"{shade}.png" for shade in (0, 120, 240)]
    for path in paths:
        Image.new("L", (2, 2), int(path.stem)).save(path)
    return lambda labels: data.ImageDataset(paths, labels, data.Preprocessing(1, "L"))


def saved_fit(dataset, outputs):
    model = nn.Sequential(nn.Flatten(), nn.Dense(outputs), input_shape=dataset.shape)
    md.fit(model, dataset, optimizer=optim.Adam(model.parameters(), 1), epochs=400)
    md.save(model, "model")
    return model


def test_the_command_predicts_ages(cli, shades):
    model = saved_fit(shades([20, 40, 60]), 1)
    lines = cli("predict model 0.png 240.png")[1].splitlines()
    assert [float(line.split()[1]) for line in lines] == pytest.approx([20, 60], abs=0.01)
    (record,) = json.loads(cli("predict model 120.png --json")[1])
    assert record["values"] == pytest.approx([40], abs=0.01)
    assert cli("predict model 0.png --csv")[1].startswith('"image","value"\n"0.png",')
    assert "task: regression" in cli("summary model")[1]
    with pytest.raises(ValueError, match="read `outputs`"):
        _ = md.predict(model, "0.png").names
    model[1].bias.assign([-100])  # one logit that is negative would be explained by its opposite
    assert explain.gradients(model, "0.png")["input"].item() == model[1].weight.item()


def test_the_command_predicts_several_values_or_tags(cli, shades):
    saved_fit(shades([[1, 9], [2, 8], [3, 7]]), 2)
    values = cli("predict model 240.png")[1].split()[1:]
    assert list(map(float, values)) == pytest.approx([3, 7], abs=0.01)
    saved_fit(shades([[0, 0], [1, 0], [1, 1]]).with_classes(["grey", "light"]), 2)
    lines = cli("predict model 0.png 240.png")[1].splitlines()
    assert [line.split()[1:2] for line in lines] == [[], ["grey"], ["light"]]
    assert json.loads(cli("predict model 120.png --json")[1])[0]["classes"] == ["grey"]


@pytest.mark.parametrize("column", [False, True])
@pytest.mark.parametrize(
    "loss",
    [
        lambda out, y: abs(out - y).mean(),
        lambda out, y: ((y.numpy() - out) ** 2).mean(),
        lambda out, y: abs(out[:, 0] - y).mean(),
        lambda out, y: abs(out - y.reshape(-1, 1)).mean(),
    ],
)
def test_a_loss_of_one_s_own_compares_each_output_with_its_own_label(loss, column):
    x = np.linspace(-1, 1, 32)[:, None]
    y, schedule = 10 * (x if column else x[:, 0]), md.training.cosine(0.3, 150)
    model, _ = fitted(x, y, 1, loss=loss, schedule=schedule)
    assert model[1].weight.item() == pytest.approx(10, abs=0.05)
    assert md.evaluate(model, (x, y), loss=loss).loss < 0.05


def test_a_loss_of_one_s_own_for_a_mean_and_a_spread():
    def loss(out, y):
        out.retain_grad()
        return abs(out[:, :1] - y).mean() + (out[:, 1] ** 2).mean()

    x = np.linspace(-1, 1, 32)[:, None]
    model, _ = fitted(x, 10 * x[:, 0], 2, loss=loss, schedule=md.training.cosine(0.3, 150))
    assert (model.task, model[1].weight[0, 0].item()) == ("regression", pytest.approx(10, abs=0.05))


def test_integers_beside_classes_that_are_numbers_sorted_as_text():
    x, y = np.eye(12), np.arange(12)
    model, _ = fitted(x, y.astype(str), 12, epochs=30)
    for use in md.evaluate, md.fit, lambda m, d: md.fit(m, (x, y.astype(str)), validation=d):
        for labels in y, np.eye(12):
            with pytest.raises(ValueError, match=r"label 2 could mean the class '2'.* '10'"):
                use(model, (x, labels))
    assert md.evaluate(model, (x, y.astype(str))).accuracy == 1
    positions = data.as_dataset((x, y.astype(str))).labels
    assert md.evaluate(model, data.as_dataset((x, positions), classes=model.classes)).accuracy == 1


def test_integers_that_can_only_be_names_or_only_positions():
    x, y = np.eye(3), np.array([1, 2, 3])
    model, _ = fitted(x, y.astype(str), 3, epochs=30)
    assert md.evaluate(model, (x, y)).accuracy == md.evaluate(model, (x, y - 1)).accuracy == 1


SCALES = {
    "0..1": lambda x: x,
    "0..255": lambda x: (255 * x).astype(np.uint8),
    r"-1\.\.|-0\.99": lambda x: 2 * x - 1,
}


@pytest.mark.parametrize("given", SCALES)
@pytest.mark.parametrize("trained", SCALES)
def test_arrays_on_another_scale_are_refused_with_both_ranges(trained, given, tmp_path):
    (x, y), model = blobs(), convnet()
    train, other = (SCALES[trained](x), y), (SCALES[given](x), y)
    md.fit(model, train)
    for use in (
        lambda model: md.evaluate(model, other),
        lambda model: md.predict(model, other[0][0]),
        lambda model: explain.saliency(model, other[0][0]),
        lambda model: md.fit(model, train, validation=other),
    ):
        if trained == given:
            use(reloaded(model, tmp_path))
            continue
        with pytest.raises(ValueError, match=f"takes values in ({trained}).* are in "):
            use(reloaded(model, tmp_path))


def test_flat_rows_on_another_scale_are_refused():
    x, y = blobs()
    model, _ = fitted(x.reshape(30, -1), y, 3, epochs=1)
    with pytest.raises(ValueError, match=r"in 0\.\.1, but these are in 0\.\.255"):
        md.predict(model, 255 * x.reshape(30, -1))
    md.fit(model, (255 * x.reshape(30, -1), y))
    with pytest.raises(ValueError, match=r"in 0\.\.255, but these are in 0\.\.1"):
        md.predict(model, x.reshape(30, -1))


@pytest.mark.parametrize(
    "x",
    [
        np.where(normal(400, 5) > 2.8, 5000, abs(normal(400, 5, seed=1)) / 4),
        np.exp(1.5 * normal(400, 30)).round(),
        np.linspace(3, -3, 400)[:, None] + normal(400, 20) / 10,
    ],
    ids=["rare spikes", "counts", "a trend"],
)
def test_features_are_not_held_to_a_picture_s_scale(x):
    model, _ = fitted(x[:200], x[:200, 1], 1, epochs=1, validation=(x[200:], x[200:, 1]))
    assert all(np.isfinite(md.predict(model, row).outputs).all() for row in x)


def test_dark_blank_and_noisy_pictures_are_on_the_same_scale():
    (x, y), model = blobs(), convnet()
    md.fit(model, (x, y))
    for pictures in x / 30, 0 * x, 0 * x + 1, x + 0.4 * normal(*x.shape), 3 * x:
        assert len(md.predict(model, pictures).labels) == 30
    line, _ = fitted([[0.0], [1.0]], [0.0, 2.0], 1)
    assert md.predict(line, [[1000.0]]).outputs.item() == pytest.approx(2000, rel=0.01)


def test_pale_arrays_with_a_normalising_preprocessing_are_on_their_own_scale():
    centred = data.Preprocessing(6, "L", transform=Normalize(0.5, 0.25))
    pale, model = data.as_dataset(blobs(), preprocessing=centred), convnet()
    assert md.fit(model, pale, validation=pale).val_loss == [md.evaluate(model, pale).loss]


def test_a_table_s_model_refuses_a_picture_in_0_to_1(cli, tmp_path):
    make_table(tmp_path / "t.csv")
    make_folder(tmp_path / "pictures", count=1)
    cli("train t.csv -o model --epochs 1")
    model, file = md.load("model"), "pictures/cat/0.png"
    with pytest.raises(ValueError, match=r"in 0\.\.255, but these are in 0\.\.1: pass files"):
        md.predict(model, data.load_image(file, mode="L"))
    assert_close(
        md.predict(model, file).outputs, model(255 * data.load_image(file, mode="L")[None])
    )


def test_a_model_of_normalised_pictures_refuses_load_image(tmp_path):
    make_folder(tmp_path, count=2)
    model = nn.Sequential(nn.Flatten(), nn.Dense(2))
    md.fit(model, data.image_folder(tmp_path, 8, transform=Normalize(0.5, 0.25)))
    with pytest.raises(ValueError, match=r"in -2\.\.2, but these are in 0\.\.1"):
        md.predict(model, data.load_image(tmp_path / "cat/0.png"))


def test_pictures_of_another_size_than_in_training_are_refused(tmp_path):
    make_folder(tmp_path / "d", count=2)
    large, small = (data.image_folder(tmp_path / "d", size) for size in (24, 8))
    model = nn.Sequential(nn.Conv2D(2, 3), nn.GlobalAvgPool2D(), nn.Dense(2), input_shape=(9, 9, 3))
    assert md.evaluate(model, small).accuracy is not None  # no size has been learnt yet
    md.fit(model, large)
    model = reloaded(model, tmp_path)
    for use in (
        lambda: md.evaluate(model, small),
        lambda: md.evaluate(model, small.arrays()),
        lambda: md.predict(model, small),
        lambda: md.fit(model, large, validation=small),
    ):
        with pytest.raises(ValueError, match="pictures of 24x24, but these are 8x8"):
            use()
    model.input_shape = small.shape
    assert md.evaluate(model, small).accuracy is not None


@pytest.mark.parametrize("through", [lambda x: x, lambda x: x[:, ::-1] * 1.0])
def test_a_picture_that_is_optimised_may_drift(through):
    backbone = nn.Sequential(md.models.Normalize([0.5] * 3, [0.25] * 3), nn.Conv2D(2, 3)).freeze()
    picture = leaf(np.random.default_rng(0).random((1, 6, 6, 3)))
    optimizer = optim.Adam([picture], 0.3)
    for _ in range(8):
        optimizer.zero_grad()
        backbone(through(picture)).sum().backward()
        optimizer.step()
    assert picture.numpy().min() < -1
    with md.no_grad():
        assert np.isfinite(backbone(picture).numpy()).all()
    with pytest.raises(ValueError, match=r"pixels in 0\.\.1"):
        backbone(leaf(np.full((1, 6, 6, 3), 255)))
