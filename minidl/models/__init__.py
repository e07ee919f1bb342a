"""Ready-made networks. Each comes built, and gives one logit per class."""

from minidl.models.normalize import Normalize, set_preprocessing
from minidl.models.resnet import ResNet, resnet18
from minidl.models.small import lenet, small_cnn
from minidl.models.unet import unet

__all__ = ["Normalize", "ResNet", "lenet", "resnet18", "set_preprocessing", "small_cnn", "unet"]
