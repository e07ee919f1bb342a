"""ImageNet weights, with the preprocessing and the class names that belong to them."""

import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple, TypeVar

from minidl import data, nn
from minidl.data.transforms import IMAGENET_MEAN, IMAGENET_STD
from minidl.files import FilePath
from minidl.models import timm_files
from minidl.models.classifier import Classifier
from minidl.models.normalize import Normalize

Model = TypeVar("Model", bound=Classifier)


class Weights(NamedTuple):
    """Trained by Ross Wightman for timm, and published under the Apache 2.0 licence."""

    repository: str
    revision: str
    sha256: str
    crop: float  # `crop_pct` in the repository's config.json
    naming: timm_files.Naming

    @property
    def file_name(self) -> str:
        return f"{self.repository}.safetensors"

    def download(self) -> Path:
        url = f"https://huggingface.co/timm/{self.repository}/resolve/{self.revision}"
        return data.download(f"{url}/model.safetensors", self.sha256, self.file_name)


WEIGHTS = {
    "resnet18": Weights(
        "resnet18.a1_in1k",
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
        0.95,
        timm_files.resnet_names,
    ),
    "resnet50": Weights(
        "resnet50.a1_in1k",
        "767268603ca0cb0bfe326fa87277f19c419566ef",
        "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
        0.95,
        timm_files.resnet_names,
    ),
    "mobilenet_v2": Weights(
        "mobilenetv2_100.ra_in1k",
        "5afa12513b048c79b9147a5d210e9bdc50035481",
        "55ea4fb3a96010b933710ebf44fc965b070d5cd054d3f35e44f2d1320b4a714e",
        0.875,
        timm_files.mobile_names,
    ),
    "efficientnet_b0": Weights(
        "efficientnet_b0.ra_in1k",
        "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a",
        "d569899762ea9b1384ee07f4af64805cf8caa1c55f9253ebb1080dc40e87a2cd",
        0.875,
        timm_files.mobile_names,
    ),
}


def imagenet_classes() -> list[str]:
    """A short, distinct name for each of ImageNet's 1000 classes, in the order of the outputs."""
    return (files("minidl.models") / "imagenet_classes.txt").read_text("utf-8").splitlines()


def with_weights(
    model: Model, name: str, pretrained: bool | FilePath, input_shape: Sequence[int]
) -> Model:
    """Build the network called `name`, with random weights or `pretrained` ones."""
    if pretrained == "":  # an unset variable would otherwise mean random weights
        raise ValueError("pretrained must be True, False or a file's path, not an empty string")
    if pretrained:
        layers = (layer for _, layer in model.backbone.members())
        model.backbone = nn.Sequential(Normalize(IMAGENET_MEAN, IMAGENET_STD), *layers)
    model.build((32, 32, *input_shape[2:]))  # the weights are the same for any size of image
    model.input_shape = tuple(input_shape)
    if pretrained:
        height, width, channels = input_shape
        mode, crop = "L" if channels == 1 else "RGB", WEIGHTS[name].crop
        model.preprocessing = data.Preprocessing((height, width), mode, "bicubic", crop=crop)
        _load(model, name, pretrained if isinstance(pretrained, str | os.PathLike) else None)
    return model


def _load(model: Classifier, name: str, own: FilePath | None) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    path = own or WEIGHTS[name].download()
    try:
        timm_files.assign(model, load_file(Path(path).expanduser()), WEIGHTS[name].naming)
    except (SafetensorError, TypeError, ValueError) as error:
        advice = f"{error!s:.200}" if own else "delete it and try again"
        raise ValueError(f"{path} is not {name}'s weights: {advice}") from error
    classes = imagenet_classes()
    if not own and len(model.head.state()["bias"]) == len(classes):  # ImageNet's head was kept
        model.task, model.classes = "classification", classes
