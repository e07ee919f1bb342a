"""Five kinds of flower, from 100 photos: a hand-written CNN and loop, then ResNet-18.

That is too few photos for either to learn much from scratch. Add --pretrained to see what works.
"""

import itertools

import numpy as np
import options

import minidl as md
from minidl import data, nn, optim, plots
from minidl.data import transforms as tf

parser = options.parser("flowers", __doc__, epochs=10)
parser.add_argument("--steps", type=options.positive, help="batches in an epoch; default: all")
parser.add_argument("--pretrained", action="store_true", help="only fit a head to ImageNet weights")
args = options.parse(parser)

# Training sees a new variation of a photo each time. Validation sees only its centre.
folder = data.fetch("flowers", args.data)
photos = data.image_folder(
    folder / "flower_photos" if (folder / "flower_photos").is_dir() else folder,
    256,
    augment=[tf.Resize(512), tf.RandomResizedCrop(224), tf.ColorJitter(), tf.RandomFlip()],
    transform=[tf.CenterCrop(224), tf.Normalize(tf.IMAGENET_MEAN, tf.IMAGENET_STD)],
)
kinds = [np.flatnonzero(photos.labels == label) for label in range(5)]
train = photos.subset(np.concatenate([kind[:20] for kind in kinds]))
valid = photos.subset(np.concatenate([kind[20:30] for kind in kinds]))
print(f"{'class':12}{'photos':>8}{'training':>10}{'validation':>12}")
counts = [np.bincount(part.labels) for part in (photos, train, valid)]
for row in zip(photos.classes, *counts):
    print("{:12}{:8}{:10}{:12}".format(*row))
plots.bars(counts[0], photos.classes, title="Photos").savefig(args.out / "classes.png")


class SimpleCNN(nn.Module):
    def __init__(self):
        self.conv1, self.conv2 = nn.Conv2D(16, 5), nn.Conv2D(32, 5)
        self.dense1, self.dense2, self.out = nn.Dense(512), nn.Dense(64), nn.Dense(5)

    def forward(self, x):
        x = md.max_pool2d(md.relu(self.conv1(x)), 2)
        x = md.max_pool2d(md.relu(self.conv2(x)), 2)
        x = md.relu(self.dense1(md.flatten(x)))
        return self.out(md.relu(self.dense2(x)))


def learn(model, optimizer, epochs, history, batch_size=2):
    """What `md.fit` does, by hand."""
    for _ in range(epochs):
        model.train()
        losses = []
        batches = data.batches(train, batch_size, shuffle=True, device=args.device)
        for x, y in itertools.islice(batches, args.steps):
            optimizer.zero_grad()
            loss = md.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        result = md.evaluate(model, valid)
        history["loss"].append(np.mean(losses))
        history["val_loss"].append(result.loss)
        print(f"epoch {len(history['loss']):2}  loss {np.mean(losses):.4f}  validation {result}")


def report(name, model, history, blank=None):
    """Save the model, and check that the copy loaded from the file is the same model."""
    md.save(model, args.out / f"{name}.safetensors", like=train)
    loaded = md.load(args.out / f"{name}.safetensors", into=blank).to(args.device)
    chances = md.predict(loaded, valid.paths[0]).probabilities  # the file knows the preprocessing
    before = md.predict(model, valid.subset([0])).probabilities
    np.testing.assert_allclose(chances, before, atol=1e-5)
    print("The reloaded model gives the same probabilities.")

    result, photo = md.evaluate(loaded, valid), data.load_image(valid.paths[0])
    figures = {
        "curves": plots.curves(history, title=name),
        "confusion": plots.confusion(result.confusion, loaded.classes, title=name),
        "photo": plots.probabilities(chances, loaded.classes, image=photo, title=name),
    }
    for kind, figure in figures.items():
        figure.savefig(args.out / f"{name}_{kind}.png")
    print(f"{result.table()}\naccuracy: {name} validation {result.accuracy:.3f} (chance is 0.2)")


if not args.pretrained:
    simple = SimpleCNN().build(train.shape).to(args.device)
    print(md.summary(simple))
    adam, history = optim.Adam(simple.parameters()), {"loss": [], "val_loss": []}
    learn(simple, adam, args.epochs // 2, history)
    learn(simple, adam, args.epochs - args.epochs // 2, history)  # training can always carry on
    report("SimpleCNN", simple, history, blank=SimpleCNN())  # a class of ours loads into a blank

resnet = md.models.resnet18(5, pretrained=args.pretrained).to(args.device)
print(f"ResNet-18 has {md.summary(resnet).parameters:,} parameters.")
history = {"loss": [], "val_loss": []}
if args.pretrained:
    resnet.backbone.freeze()  # it can already see, so only the head's 2,565 numbers are learnt
    learn(resnet, optim.Adam(resnet.head.parameters(), lr=0.01), args.epochs, history, 10)
    report("pretrained", resnet, history)
else:
    learn(resnet, optim.SGD(resnet.parameters(), lr=0.1), args.epochs, history)
    report("ResNet-18", resnet, history)
    print("100 photos are too few to learn to see from scratch. Try --pretrained.")
