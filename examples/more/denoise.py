"""Take the noise out of Fashion-MNIST pictures, with a convolutional autoencoder.

The encoder squeezes a noisy picture into fewer numbers, which have room for the garment and not for
the noise. The decoder draws the picture again from those.
"""

import argparse
from pathlib import Path

import numpy as np

import minidl as md
from minidl import data, nn, plots

parser = argparse.ArgumentParser(description=__doc__)
add = parser.add_argument
add("--epochs", type=int, default=3, help="default: %(default)s")
add("--count", type=int, default=60_000, help="pictures to train on; default: %(default)s")
add("--noise", type=float, default=0.3, help="its standard deviation; default: %(default)s")
add("--data", type=Path, help="a copy of the data set; default: MINIDL_DATA, or a download")
add("--out", type=Path, default=Path("out", "denoise"), help="default: %(default)s")
add("--seed", type=int, default=0)
add("--device", choices=("cpu", "cuda"), default="cpu")
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)
md.seed(args.seed)
folder, rng = data.fetch("fashion", args.data), np.random.default_rng(args.seed)


def noisy_and_clean(part, count):
    clean = data.read_idx(folder / f"{part}-images-idx3-ubyte.gz")[:count, ..., None]
    clean = clean.astype(np.float32) / 255
    return (clean + args.noise * rng.standard_normal(clean.shape, np.float32)).clip(0, 1), clean


train, (noisy, clean) = noisy_and_clean("train", args.count), noisy_and_clean("t10k", args.count)

encoder = nn.Sequential(
    nn.Conv2D(32, 4, stride=2, padding=1, activation="relu"),  # 28 x 28 becomes 14 x 14
    nn.Conv2D(32, 4, stride=2, padding=1, activation="relu"),  # and 7 x 7
    nn.Conv2D(8, 3, padding="same"),  # 392 numbers for 784 pixels
)
decoder = nn.Sequential(
    nn.Conv2D(32, 3, padding="same", activation="relu"),
    nn.ConvTranspose2D(32, 4, stride=2, padding=1, activation="relu"),
    nn.ConvTranspose2D(1, 4, stride=2, padding=1),
)
model = nn.Sequential(encoder, decoder, input_shape=(28, 28, 1)).to(args.device)
print(md.summary(model))

# The labels are the clean pictures, so the loss is the mean squared error.
schedule = md.training.cosine(0.003, args.epochs)
md.fit(model, train, epochs=args.epochs, batch_size=64, schedule=schedule, verbose=True)

denoised = md.predict(model, noisy, batch_size=256).outputs.clip(0, 1)
blurred = md.conv2d(noisy, np.outer([1, 2, 1], [1, 2, 1])[..., None, None] / 16, padding="same")
attempts = {"noisy input": noisy, "3x3 blur": blurred, "autoencoder": denoised}
errors = {name: md.mse(pictures, clean).item() for name, pictures in attempts.items()}
for name, error in errors.items():
    print(f"{name:12} mean squared error {error:.4f}, PSNR {-10 * np.log10(error):.1f} dB")

plots.side_by_side(noisy, denoised, clean, count=10).savefig(args.out / "denoised.png")
print(f"The picture is in {args.out}")
