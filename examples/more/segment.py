"""Say which garment each pixel belongs to, with a U-Net.

Each scene is two Fashion-MNIST items at random places on a noisy canvas, so its mask is known.
"""

import argparse
from pathlib import Path

import numpy as np

import minidl as md
from minidl import data, optim, plots

CLASSES = ["background", "top", "trouser", "dress", "shoe", "bag"]
CLASS_OF = np.array([1, 2, 1, 3, 1, 4, 1, 4, 5, 4])  # for each of Fashion-MNIST's ten labels
SIDE, IGNORED = 48, 255

parser = argparse.ArgumentParser(description=__doc__)
add = parser.add_argument
add("--epochs", type=int, default=4, help="default: %(default)s")
add("--count", type=int, default=2500, help="scenes to train on; default: %(default)s")
add("--data", type=Path, help="a copy of the data set; default: MINIDL_DATA, or a download")
add("--out", type=Path, default=Path("out", "segment"), help="default: %(default)s")
add("--seed", type=int, default=0)
add("--device", choices=("cpu", "cuda"), default="cpu")
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)
md.seed(args.seed)
folder, rng = data.fetch("fashion", args.data), np.random.default_rng(args.seed)


def scenes(part, count):
    items = data.read_idx(folder / f"{part}-images-idx3-ubyte.gz")
    kinds = CLASS_OF[data.read_idx(folder / f"{part}-labels-idx1-ubyte.gz")]
    canvases, masks = rng.uniform(0, 0.3, (count, SIDE, SIDE)), np.zeros((count, SIDE, SIDE), int)
    for canvas, mask in zip(canvases, masks):
        for n in rng.integers(len(items), size=2):
            item, (top, left) = items[n] / 255, rng.integers(SIDE - 27, size=2)
            place = np.s_[top : top + 28, left : left + 28]
            canvas[place][item > 0.1] = item[item > 0.1]
            mask[place][item > 0.02] = IGNORED  # a faint pixel may be the item, or its halo
            mask[place][item > 0.1] = kinds[n]
    return data.as_dataset((canvases[..., None], masks), classes=CLASSES)


train, test = scenes("train", args.count), scenes("t10k", min(args.count, 1000))
model = md.models.unet(len(CLASSES), input_shape=train.shape).to(args.device)
md.fit(
    model,
    train,
    optimizer=optim.AdamW(model.parameters()),
    schedule=md.training.cosine(0.005, args.epochs),
    ignore_index=IGNORED,
    clip_norm=1,
    epochs=args.epochs,
    batch_size=8,
    verbose=True,
)

result = md.evaluate(model, test)
print(f"U-Net:          pixel accuracy {result.accuracy:.3f}, mean IoU {result.mean_iou:.3f}")
print(", ".join(f"{name} {iou:.2f}" for name, iou in zip(CLASSES, result.iou)))

# Most pixels are background, so a model that says nothing else has a fair accuracy, and a poor IoU.
share = result.confusion[0].sum() / result.confusion.sum()
print(f"all background: pixel accuracy {share:.3f}, mean IoU {share / len(CLASSES):.3f}")

x, masks = test.subset(slice(8)).arrays()
figure = plots.side_by_side(x, md.predict(model, x).labels, masks, classes=CLASSES)
figure.savefig(args.out / "masks.png")
print(f"The picture is in {args.out}")
