"""Recognise 40 people from 400 small photos, with LeNet. Needs SciPy to read the file.

The faces are from AT&T Laboratories Cambridge.
"""

import numpy as np
import options
import scipy.io

import minidl as md
from minidl import data, nn, optim, plots

# The photos that the tutorial's random split held out
TEST = [253, 330, 67, 341, 19, 212, 271, 172, 247, 393, 258, 331, 75, 99, 213, 5, 291, 367, 51, 293]
TEST += [361, 144, 275, 305, 248, 17, 177, 20, 166, 194, 28, 2, 53, 112, 160, 333, 352, 15, 300, 90]

parser = options.parser("faces", __doc__, epochs=480)
parser.add_argument("--size", type=options.positive, default=28, help="the photos' own is 64")
args = options.parse(parser)

# MATLAB keeps one photo in each column, and lists its pixels column by column.
columns = scipy.io.loadmat(data.fetch("faces", args.data) / "olivettifaces.mat")["faces"]
photos = columns.T.reshape(400, 64, 64, 1).transpose(0, 2, 1, 3) / 242
resize = data.transforms.Resize(args.size, "bilinear_no_antialias")
faces = data.as_dataset(([resize(photo) for photo in photos], np.arange(400) // 10))
train, test = faces.subset(np.setdiff1d(range(400), TEST)), faces.subset(TEST)


def small(shape, rng):
    return rng.uniform(-0.01, 0.01, shape)


model = nn.Sequential(
    nn.Conv2D(20, 5, activation="tanh", init=small),
    nn.MaxPool2D(2),
    nn.Conv2D(50, 5, activation="tanh", init=small),
    nn.MaxPool2D(2),
    nn.Flatten(),
    nn.Dense(500, activation="tanh", init=small),
    nn.Dense(40, activation="softmax", init=small),
    input_shape=faces.shape,
).to(args.device)
print(md.summary(model))

# With weights this small, the loss barely moves for the first 200 epochs or so.
history = md.fit(
    model,
    train,
    optimizer=optim.SGD(model.parameters(), lr=0.01, momentum=0.9),
    loss=md.cross_entropy,
    epochs=args.epochs,
    batch_size=40,
)
history.plot(args.out / "curves.png")

guess = md.predict(model, test).labels
captions = [f"{truth} seen as {label}" for truth, label in zip(test.labels, guess)]
colors = np.where(guess == test.labels, "black", "red")
figure = plots.images(test.arrays()[0], captions, columns=10, colors=colors)
figure.savefig(args.out / "test_faces.png")

print(f"accuracy: training {history.accuracy[-1]:.3f}, test {np.mean(guess == test.labels):.3f}")
