"""Datasets: picture folders, pixel tables and arrays, served in batches."""

from minidl.data import transforms
from minidl.data.batching import Batches, batches
from minidl.data.dataset import ArrayDataset, Data, Dataset, as_dataset, concatenate, split
from minidl.data.folder import ImageDataset, image_folder
from minidl.data.images import image_files, load_image
from minidl.data.preprocessing import Preprocessing

__all__ = [
    "ArrayDataset",
    "Batches",
    "Data",
    "Dataset",
    "ImageDataset",
    "Preprocessing",
    "as_dataset",
    "batches",
    "concatenate",
    "image_files",
    "image_folder",
    "load_image",
    "split",
    "transforms",
]
