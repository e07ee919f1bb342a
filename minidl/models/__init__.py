"""Ready-made networks. Each comes built, and gives one logit per class."""

from minidl.models.blocks import SqueezeExcitation
from minidl.models.classifier import Classifier
from minidl.models.mobile import efficientnet_b0, mobilenet_v2
from minidl.models.normalize import Normalize, set_preprocessing
from minidl.models.pretrained import imagenet_classes
from minidl.models.resnet import ResNet, resnet18, resnet50
from minidl.models.small import lenet, small_cnn
from minidl.models.unet import unet

__all__ = [
    "Classifier",
    "Normalize",
    "ResNet",
    "SqueezeExcitation",
    "efficientnet_b0",
    "imagenet_classes",
    "lenet",
    "mobilenet_v2",
    "resnet18",
    "resnet50",
    "set_preprocessing",
    "small_cnn",
    "unet",
]
