"""Change a photo too little to see, and enough to change a pretrained network's answer.

The fast gradient sign method (FGSM; Goodfellow, Shlens and Szegedy, 2014) takes the gradient of
the loss with respect to the pixels instead of the weights, and steps the way that raises the loss.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib import cbook

import minidl as md
from minidl import plots

parser = argparse.ArgumentParser(description=__doc__)
add = parser.add_argument
add("--photo", type=Path, help="default: Matplotlib's portrait of Grace Hopper")
add("--epsilon", type=float, default=2, help="the most that a value may move, of 255; default: 2")
add("--target", default="goldfish", help="the ImageNet class to aim for; default: goldfish")
add("--out", type=Path, default=Path("out", "adversarial"), help="default: %(default)s")
add("--seed", type=int, default=0)
add("--device", choices=("cpu", "cuda"), default="cpu")
args = parser.parse_args()
if args.target not in md.models.imagenet_classes():
    parser.error(f"{args.target!r} is not one of md.models.imagenet_classes()")
if not 0 < args.epsilon <= 255:
    parser.error(f"--epsilon must be above 0 and at most 255, not {args.epsilon:g}")

model = md.models.resnet50(pretrained=True).eval().freeze().to(args.device)
photo = model.preprocessing(args.photo or cbook.get_sample_data("grace_hopper.jpg", False))
label, target = md.predict(model, photo).labels[0], model.classes.index(args.target)
epsilon = args.epsilon / 255


def uphill(pixels, label):
    """For each value, +1 or -1: the way to move it so that `label` becomes less likely."""
    x = md.Tensor(pixels[None], requires_grad=True, device=args.device)
    md.cross_entropy(model(x), [label]).backward()
    return np.sign(x.grad.numpy()[0])


def near_photo(pixels):
    return pixels.clip(photo - epsilon, photo + epsilon).clip(0, 1)


fgsm = near_photo(photo + epsilon * uphill(photo, label))

# To choose the answer, go downhill on that class's loss, in several smaller steps.
aimed = photo
for _ in range(20):
    aimed = near_photo(aimed - epsilon / 4 * uphill(aimed, target))

# As large a change in a random direction, to show that it is the direction that matters.
noisy = near_photo(photo + epsilon * np.random.default_rng(args.seed).choice([-1, 1], photo.shape))

# Round to 8 bits, so that each is a picture that a file could hold.
kinds = "photo", "random signs", "FGSM", "20 aimed steps"
pictures = np.round(np.stack([photo, noisy, fgsm, aimed]) * 255) / 255
result, captions = md.predict(model, pictures), []
for kind, name, chances in zip(kinds, result.names, result.probabilities):
    captions.append(f"{name} {chances.max():.2f}")
    print(f"{kind:16}{captions[-1]:28}{model.classes[label]} {chances[label]:.3f}")

changes = (0.5 + (pictures - photo) / (2 * epsilon)).clip(0, 1)
captions += ["no change", *kinds[1:]]
title = f"ResNet-50's answers, above the changes (at most {args.epsilon:g}/255, magnified)"
args.out.mkdir(parents=True, exist_ok=True)
plots.images([*pictures, *changes], captions, title=title).savefig(args.out / "adversarial.png")
print(f"Wrote {args.out / 'adversarial.png'}")
