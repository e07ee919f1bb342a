"""Train a small CNN on the sample of Fashion-MNIST that comes with the package."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

import minidl as md
from minidl import data, optim, plots
from minidl.files import check_writable, write_atomically
from minidl.plots.canvas import INK, ORANGE
from minidl.saving.files import check_destination

FASHION = Path(__file__).with_name("fashion")  # its LICENSE gives the credit
CLASSES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot".split(",")  # noqa: SIM905
EPOCHS, LR = 10, 2e-3
SHOWN = 24  # test images in the picture


def fashion(part: str) -> data.Dataset:
    """The 5,000 images of "train" or the 1,000 of "test", in 0..1."""
    raw = data.read_idx(FASHION / f"{part}-images.idx.gz", FASHION / f"{part}-labels.idx.gz")
    scaled = data.ArrayDataset(raw.x / 255, raw.labels, CLASSES)
    return data.as_dataset(scaled, preprocessing=data.Preprocessing(28, "L"))


def run_demo(folder: Path, *, epochs: int = EPOCHS, seed: int = 0, device: str = "cpu") -> None:
    picture, model_file = folder / "fashion.png", folder / "fashion.safetensors"
    page = folder / "fashion.html"
    for path in picture, page:
        check_writable(path)
    md.seed(seed)
    train, test = fashion("train"), fashion("test")
    model = md.models.small_cnn(len(CLASSES)).to(device)
    check_destination(model_file, model.state().values())
    print(f"Fashion-MNIST (Zalando SE): {len(train):,} training and {len(test):,} test images\n")
    print(md.summary(model), end="\n\n", flush=True)

    # The test images are only watched: nothing is chosen by how they score.
    history = md.fit(
        model,
        train,
        optimizer=optim.Adam(model.parameters(), LR),
        schedule=md.training.cosine(LR, epochs),
        epochs=epochs,
        validation=test,
        verbose=True,
    )
    if not history.epochs:
        raise KeyboardInterrupt
    md.save(model, model_file)
    print(f"\nTest accuracy {md.evaluate(model, test).accuracy:.3f}\n", flush=True)

    print(f"Wrote {model_file}: the trained model")
    curves = history.plot(title="Training, validated on the test images")
    sheet = _stack([curves, _predictions(model, test.subset(range(SHOWN)))])
    sheet.save(png := io.BytesIO(), "PNG")
    write_atomically(picture, png.getvalue())
    print(f"Wrote {picture}: curves and predictions")
    image, label = test[0]
    md.explain.write_page(model, image, page, title=f"A test image: {CLASSES[int(label)]}")
    print(f"Wrote {page}: open it in a browser to look inside the network")


def _predictions(model: md.nn.Module, samples: data.Dataset) -> Any:
    (images, truth), result = samples.arrays(), md.predict(model, samples)
    assert result.probabilities is not None
    captions = [
        f"{name} {row.max():.0%}" + ("" if name == CLASSES[true] else f"\nis: {CLASSES[true]}")
        for name, row, true in zip(result.names, result.probabilities, truth)
    ]
    colors = [INK if right else ORANGE for right in result.labels == truth]
    return plots.images(images, captions, columns=8, colors=colors, title="The first test images")


def _stack(figures: Sequence[Any], width: int = 1200) -> Image.Image:
    """Figures one above the other, at the same width."""
    parts = []
    for figure in figures:
        figure.savefig(file := io.BytesIO(), format="png", dpi=width / figure.get_figwidth())
        parts.append(Image.open(file))
    sheet, top = Image.new("RGB", (width, sum(part.height for part in parts)), "white"), 0
    for part in parts:
        sheet.paste(part, (0, top))
        top += part.height
    return sheet
