"""Tell a playing card's suit, with a CNN that uses dropout to learn from very few pictures."""

import numpy as np
import options

import minidl as md
from minidl import data, nn, optim, plots

args = options.parse(options.parser("cards", __doc__, epochs=100))

cards = data.image_folder(data.fetch("cards", args.data), 100, mode="RGBA")
suits = [np.flatnonzero(cards.labels == label) for label in range(4)]
known = cards.subset(np.concatenate([suit[:40] for suit in suits]))
test = cards.subset(np.concatenate([suit[40:43] for suit in suits]))
# The cards are sorted by suit, so their last 20% would all be one suit. This takes 20% of each.
train, valid = data.split(known, 0.2, seed=args.seed)

# To the network, a card is four grids of numbers.
card, _ = test[3]
views = [card, *card.transpose(2, 0, 1)]
figure = plots.images(views, ["card", "red", "green", "blue", "alpha"], columns=5)
figure.savefig(args.out / "channels.png")

model = nn.Sequential(
    nn.Conv2D(40, 4, activation="relu"),
    nn.Conv2D(40, 4, activation="relu"),
    nn.MaxPool2D(4),
    nn.Dropout(0.25),
    nn.Conv2D(80, 4, activation="relu"),
    nn.Conv2D(80, 4, activation="relu"),
    nn.MaxPool2D(4),
    nn.Dropout(0.35),
    nn.Flatten(),
    nn.Dense(256, activation="relu"),
    nn.Dropout(0.25),
    nn.Dense(4, activation="softmax"),
    input_shape=(100, 100, 4),
).to(args.device)
print(md.summary(model))

history = md.fit(
    model,
    train,
    validation=valid,
    optimizer=optim.Adam(model.parameters()),
    loss=md.cross_entropy,  # a class number gives the same loss as its one-hot row
    epochs=args.epochs,
    batch_size=40,
    verbose=True,
)
history.plot(args.out / "curves.png")

guess = md.predict(model, test)
colors = np.where(guess.labels == test.labels, "black", "red")
figure = plots.images(test.arrays()[0], guess.names, columns=6, colors=colors, title="Predictions")
figure.savefig(args.out / "test_cards.png")

results = {"training": md.evaluate(model, train), "test": md.evaluate(model, test)}
for name, result in results.items():
    print(f"\n{name} cards\n{result.table()}")
    figure = plots.confusion(result.confusion, cards.classes, title=f"{name.title()} cards")
    figure.savefig(args.out / f"confusion_{name}.png")
print("accuracy:", ", ".join(f"{name} {result.accuracy:.3f}" for name, result in results.items()))
