"""Datasets: picture folders, pixel tables and arrays, served in batches."""

from minidl.data import transforms
from minidl.data.batching import Batches, batches
from minidl.data.catalog import fetch
from minidl.data.dataset import ArrayDataset, Data, Dataset, as_dataset
from minidl.data.downloads import download
from minidl.data.folder import ImageDataset, image_folder
from minidl.data.idx import read_idx
from minidl.data.images import image_files, load_image
from minidl.data.joining import concatenate
from minidl.data.preprocessing import Preprocessing
from minidl.data.splitting import split
from minidl.data.tables import read_csv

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
    "download",
    "fetch",
    "image_files",
    "image_folder",
    "load_image",
    "read_csv",
    "read_idx",
    "split",
    "transforms",
]
