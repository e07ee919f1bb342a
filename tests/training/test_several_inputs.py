"""Models with several inputs, through every call that takes a model."""

import numpy as np
import pytest
from PIL import Image

import minidl as md
from minidl import data, nn, optim
from minidl.data import transforms
from tests.arrays import assert_close, normal
from tests.training.toys import assert_same, blobs, convnet, weights


class Siamese(nn.Module):
    def __init__(self):
        self.branch = nn.Sequential(nn.Conv2D(4, 3, activation="relu"), nn.Flatten(), nn.Dense(8))
        self.head = nn.Dense(1)

    def forward(self, a, b):
        return self.head(abs(self.branch(a) - self.branch(b)))


class WithFeatures(nn.Module):
    """A picture in 0..1, and two features in 0..255."""

    def __init__(self):
        self.head = nn.Dense(3)

    def forward(self, picture, features):
        return self.head(md.concatenate([md.flatten(picture), features / 255], -1))


def pairs(count=60, seed=0):
    x, y = blobs(count, seed=seed)
    partners = np.random.default_rng(seed).permutation(count)
    return (x, x[partners]), (y == y[partners]).astype(int)


def mixed(count=30):
    x, y = blobs(count)
    return (x, np.random.default_rng(0).uniform(0, 255, (count, 2))), y


def test_a_siamese_pair_learns_what_a_loop_by_hand_does(device):
    (xa, xb), y = pairs(20)
    models = []
    for _ in range(2):
        md.seed(0)
        models.append(Siamese().build((6, 6, 1), (6, 6, 1)).to(device))
    md.fit(models[0], ((xa, xb), y), batch_size=5, shuffle=False)
    optimizer = optim.Adam(models[1].parameters())
    for rows in np.split(np.arange(20), 4):
        optimizer.zero_grad()
        md.binary_cross_entropy(models[1](xa[rows], xb[rows]), y[rows]).backward()
        optimizer.step()
    assert_same(*map(weights, models))


def test_fit_evaluate_and_predict_keep_the_inputs_in_step():
    model, (x, y) = Siamese(), pairs(seed=1)
    history = md.fit(model, pairs(240), validation=(list(x), y), epochs=25, batch_size=8)
    assert model.input_shape == ((6, 6, 1), (6, 6, 1)) and model.task == "classification"
    assert md.evaluate(model, (x, y)).accuracy == history.val_accuracy[-1] > 0.9
    for inputs in x, list(x), (x, y), data.as_dataset((x, y)):
        assert_close(md.predict(model, inputs, batch_size=7).outputs, model(*x).numpy())
    assert_close(md.predict(model, (x[0][3], x[1][3])).outputs, model(*x).numpy()[3:4])


def test_summary_and_profile():
    summary = md.summary(model := Siamese(), (6, 6, 1), (6, 6, 1))
    assert summary == md.summary(model) == md.summary(Siamese().build(model.input_shape))
    assert summary.parameters == 40 + 520 + 9  # the branch's weights count once, its work twice
    assert summary.multiply_adds == 2 * (16 * 36 + 512) + 8
    assert str(summary).count("6 x 6 x 1") == 2
    assert {"branch.0", "head"} <= {layer.name for layer in md.profile(model, pairs(4)).layers}


def test_files_and_checkpoints_keep_each_inputs_shape_and_range(tmp_path):
    (x, features), _ = pair = mixed()
    md.fit(whole := WithFeatures(), pair, epochs=2)
    for epochs in 1, 2:
        md.seed(0)
        md.fit(model := WithFeatures(), pair, epochs=epochs, checkpoint=tmp_path / "a", resume=True)
    assert_same(weights(model), weights(whole))
    md.save(WithFeatures().build((6, 6, 1), (2,)), tmp_path / "b", like=pair)
    for name in "ab":
        loaded = md.load(tmp_path / name, into=WithFeatures())
        assert loaded.input_shape == ((6, 6, 1), (2,))
        assert_close(loaded.input_range, [(x.min(), x.max()), (features.min(), features.max())])
        assert len(md.predict(loaded, (x, features)).labels) == 30
        with pytest.raises(ValueError, match=r"takes values in 0\.\.1"):
            md.predict(loaded, (x * 255, features))


@pytest.mark.accel
def test_capture(cuda, replays):
    results = []
    for capture in False, True:
        md.seed(0)
        md.fit(model := Siamese().to("cuda"), pairs(24), batch_size=4, capture=capture)
        results.append(weights(model))
    assert len(replays) == 4
    assert_same(*results)


def test_datasets_split_join_and_batch():
    numbers = np.arange(10)
    whole = data.as_dataset(((numbers[:, None] * [1, 1], -numbers), numbers % 2))
    assert whole.shape == ((2,), ()) and whole[3][0][1] == -3 and whole[3][1] == 1
    joined = data.concatenate(data.split(whole, 0.4))
    (a, b), y = joined.arrays()
    assert sorted(a[:, 0]) == list(numbers) and (b == -a[:, 0]).all() and (y == b % 2).all()
    for (a, b), y in data.batches(joined, 4, shuffle=True):
        assert (b.numpy() == -a.numpy()[:, 0]).all() and (y.numpy() == b.numpy() % 2).all()


def test_an_input_may_be_picture_files(tmp_path):
    for n, picture in enumerate(blobs(6)[0]):
        (tmp_path / f"class{n % 2}").mkdir(exist_ok=True)
        Image.fromarray(np.uint8(picture[..., 0] * 255)).save(tmp_path / f"class{n % 2}/{n}.png")
    photos = data.image_folder(tmp_path, 6, mode="L", augment=transforms.RandomFlip())
    others = photos.subset([1, 4, 0, 2, 5, 3])
    pair, model = ((photos, others), photos.labels == others.labels), Siamese()
    md.fit(model, pair)
    expected = model(photos.arrays()[0], others.arrays()[0]).numpy()
    assert_close(md.predict(model, (photos.paths, others.paths)).outputs, expected)
    ((a, b), _), *_ = data.batches(((photos, photos), pair[1]), 6, augment=True, seed=0)
    assert (a.numpy() != b.numpy()).any()  # each is flipped by chances of its own


@pytest.mark.parametrize("kind", [tuple, list])
def test_a_sequence_of_samples_is_still_one_input(kind):
    x, model = normal(2, 2), nn.Sequential(nn.Dense(2))  # as many values as samples
    assert data.as_dataset((kind(x), [0, 1])).shape == (2,)
    md.fit(model, (kind(x), [0, 1]))
    assert_close(md.predict(model, kind(x)).outputs, model(x).numpy())


def test_two_pairs_are_not_two_samples():
    (x, y), model = pairs(2), Siamese()
    md.fit(model, (x, y))
    assert_close(md.predict(model, x).outputs, model(*x).numpy())


def built():
    return Siamese().build((6, 6, 1), (6, 6, 1))


@pytest.mark.parametrize(
    "attempt, message",
    [
        (lambda x, y: md.fit(Siamese(), (x[0], y)), "has 1 input.*missing.*'b'"),
        (lambda x, y: md.fit(convnet(), (x, y)), "has 2 input.*Sequential"),
        (lambda x, y: md.fit(Siamese(), ((x[0], x[1][:5]), y)), r"\(5, 6, 6, 1\).*60 labels"),
        (lambda x, y: md.predict(built(), x[0]), "takes 2 inputs"),
        (lambda x, y: md.predict(built(), (x[0], x[1][:5])), r"\[60, 5\] samples"),
        (lambda x, y: md.predict(convnet(), data.as_dataset((x, y))), "has 2 input"),
        (lambda x, y: built()(x[0], x[1].transpose(0, 3, 1, 2)), "NCHW"),
        (lambda x, y: md.explain.saliency(built(), x), "one input, and Siamese takes 2"),
        (lambda x, y: md.explain.activations(Siamese(), x), "one input"),
        (lambda x, y: md.explain.receptive_field(built(), "head"), "one input"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt(*pairs())


def test_the_command_line_lists_the_layers_but_cannot_predict(cli):
    md.save(built(), "pair.safetensors")
    assert cli("summary pair.safetensors")[0] == 0
    Image.new("L", (8, 8)).save("photo.png")
    status, _, errors = cli("predict pair.safetensors photo.png")
    assert status and "several inputs" in errors
