"""Horse or human? Train a CNN on rendered pictures, then look at what its layers see."""

from pathlib import Path

import numpy as np
import options

import minidl as md
from minidl import data, nn, optim, plots

parser = options.parser("horses", __doc__, epochs=15)
parser.add_argument("--steps", type=options.positive, default=8, help="batches in an epoch")
parser.add_argument("--photos", type=Path, help="a folder of your own photos to classify")
args = options.parse(parser)

# Each picture's label is the name of its folder.
folder = data.fetch("horses", args.data)
train = data.image_folder(folder / "horse-or-human", 300, resample="nearest")
valid = data.image_folder(folder / "validation-horse-or-human", 300, resample="nearest")
x, y = train.subset(np.linspace(0, len(train) - 1, 16, dtype=int)).arrays()
plots.images(x, [train.classes[label] for label in y]).savefig(args.out / "samples.png")

model = nn.Sequential(
    nn.Conv2D(16, 3, activation="relu"),
    nn.MaxPool2D(2),
    nn.Conv2D(32, 3, activation="relu"),
    nn.MaxPool2D(2),
    nn.Conv2D(64, 3, activation="relu"),
    nn.MaxPool2D(2),
    nn.Flatten(),
    nn.Dense(512, activation="relu"),  # nearly all of the parameters are here
    nn.Dense(1, activation="sigmoid"),  # one number is enough: the chance of a human
    input_shape=(300, 300, 3),
).to(args.device)
print(md.summary(model))

history = md.fit(
    model,
    train,
    validation=valid,
    optimizer=optim.RMSprop(model.parameters(), lr=0.001),
    loss=md.binary_cross_entropy,
    epochs=args.epochs,
    steps_per_epoch=args.steps,
    batch_size=128,
    verbose=True,
)
history.plot(args.out / "curves.png")

# Pictures with no labels. The model remembers how to resize them.
photos = args.photos or folder / "test-horse-human"
if not args.photos and not photos.is_dir():
    photos = valid.paths[:: len(valid) // 8 + 1]
guess = md.predict(model, photos)
print(f"{'photo':24}{'prediction':12}chance of a human")
for path, name, chances in zip(guess.paths, guess.names, guess.probabilities):
    print(f"{path.name:24}{name:12}{chances[1]:.3f}")

# Follow one picture through the layers: the deeper the map, the smaller and more abstract it is.
outputs = md.explain.activations(model, x[:1])
maps = {f"{n} {type(layer).__name__}": outputs[str(n)] for n, layer in enumerate(model[:6])}
plots.feature_maps(maps).savefig(args.out / "feature_maps.png")
for name, values in maps.items():
    print(f"{name:14}{values.shape[1:]!s:16}{np.mean(values == 0):4.0%} zeros")

print(f"accuracy: training {history.accuracy[-1]:.3f}, validation {history.val_accuracy[-1]:.3f}")
