"""Finding and decoding picture files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, UnidentifiedImageError

from minidl.data import appearance, reduced
from minidl.data import pixels as px
from minidl.data.pixels import Array, Size
from minidl.data.transforms import Resize
from minidl.files import FilePath

Source = FilePath | Image.Image

# Pillow knows more formats, but some are not pictures (HDF5) or start other programs (EPS).
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000", "QOI", "PSD")
UNSIGNED_FORMATS = {".tga": "TGA", ".ico": "ICO", ".pcx": "PCX"}  # no reliable signature
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
# A file with such a name is a picture, so failing to read it is an error and no reason to skip it.
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm"),
    *(".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif", ".jxl", ".svg", ".dcm", ".exr"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", *UNSIGNED_FORMATS),
}
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def load_image(
    path: Source, size: Size | None = None, *, mode: str = "RGB", resample: str = "bilinear"
) -> Array:
    """A file or Pillow image as a float32 (height, width, channels) array in 0..1, upright."""
    px.check_choice("mode", mode, px.CHANNELS)
    px.check_choice("resample", resample, px.RESAMPLES)
    return px.to_float(decode(path, mode, None if size is None else Resize(size, resample)))


def image_files(folder: FilePath) -> list[Path]:
    """Every picture in a folder and the folders within it, sorted. Hidden files are left out."""
    files = list(_walk(Path(folder).expanduser(), ()))
    if not files:
        raise ValueError(f"there are no pictures in {folder}")
    return files


def decode(source: Source, mode: str, resize: Resize | None) -> Array:
    """The one path from picture to pixels, so that training and prediction see the same ones."""
    with _opened(source) as image:
        # The caller's own Pillow image must keep its size.
        original = None if image is source else reduced.draft(image, resize)
        return _pixels(image, mode, resize, original)


def verify(path: FilePath) -> None:
    """Raise what `decode` would, in less time: a JPEG is decoded at an eighth of its size."""
    with _opened(path) as image:
        image.draft(None, (1, 1))
        _pixels(image, "RGBA", Resize(1, "nearest"))


def _pixels(
    image: Image.Image, mode: str, resize: Resize | None, original: px.Original | None = None
) -> Array:
    appearance.load(image)
    if image.mode.startswith(("I", "F")):  # Pillow's `convert` would clip these at 255
        return _from_high_depth_grey(appearance.high_depth_grey(image), mode, resize)
    colours, image = appearance.srgb_transform(image), appearance.upright(image)
    if colours and (mode == "RGBA" or image.has_transparency_data):
        alpha = image.convert("RGBA").getchannel("A")
        image, colours = colours.apply(image.convert(colours.input_mode)), None
        image.putalpha(alpha)
    image = _convert(image, colours.input_mode if colours else mode)
    if resize and resize.resample in px.FILTERS:
        size = px.check_size(resize.size)
        image = px.resize_image(image, size, resize.resample, resize.crop, original)
        resize = None
    if colours:  # as late as can be, when there are fewest pixels
        image = colours.apply(image).convert(mode)
    pixels = px.from_pillow(image)
    return resize(pixels) if resize else pixels


def _convert(image: Image.Image, mode: str) -> Image.Image:
    """Change the mode. Where alpha has to go, lay the picture on white, as a viewer shows it."""
    if image.has_transparency_data and mode != "RGBA":
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        if image.getchannel("A").getextrema()[0] != 255:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if image.mode == "LAB":
        image = image.convert("RGB")
    return image if image.mode == mode else image.convert(mode)


def _from_high_depth_grey(pixels: Array, mode: str, resize: Resize | None) -> Array:
    if mode != "RGBA":
        pixels = np.where(pixels[..., 1:], pixels[..., :1], 1)  # on white
    pixels = resize(pixels) if resize else pixels
    return pixels.take([0, 0, 0, 1][: px.CHANNELS[mode]], axis=2)


@contextmanager
def _opened(source: Source) -> Iterator[Image.Image]:
    """The image; whatever goes wrong while it is in use becomes one error that names the file."""
    if isinstance(source, Image.Image):
        with _errors_naming(getattr(source, "filename", "") or "the image"):
            yield source
    elif isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        # A small picture takes one read: each hands the interpreter to another thread.
        with path.open("rb", buffering=2**18) as file, _errors_naming(source):
            yield _identify(file, path.suffix.lower())
    else:
        raise TypeError(f"expected a path or a Pillow image, not {type(source).__name__}")


@contextmanager
def _errors_naming(name: object) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise ValueError(f"cannot read {name}: damaged, or not a known picture format") from None
    except Exception as error:  # Pillow's decoders raise many types for a damaged file
        cause = " ".join(str(error).split()) or type(error).__name__
        raise ValueError(f"cannot read {name}: {cause}") from error


def _identify(file: BinaryIO, suffix: str) -> Image.Image:
    formats = [UNSIGNED_FORMATS[suffix], *FORMATS] if suffix in UNSIGNED_FORMATS else [*FORMATS]
    header = file.read(32)
    if header[4:8] == b"ftyp" and header[8:12] in HEIC_BRANDS and b"avif" not in header:
        try:
            import pillow_heif
        except ImportError:
            raise ValueError("HEIC needs the heic extra: pip install 'minidl[heic]'") from None
        pillow_heif.register_heif_opener()
        formats = ["HEIF"]
    Image.init()
    return Image.open(file, formats=[name for name in formats if name in Image.OPEN])  # AVIF is new


def _walk(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    real = folder.resolve()
    if real in ancestors:  # a link back up the tree
        return
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        if path.name.startswith(".") or path.name in SYSTEM_FOLDERS:
            continue
        if path.is_dir():
            yield from _walk(path, (*ancestors, real))
        elif is_picture(path):
            yield path


def is_picture(path: Path) -> bool:
    if path.suffix.lower() in SUFFIXES:
        return path.is_file() or not path.exists()  # a broken link is a missing picture
    if not path.is_file():
        return False
    with path.open("rb") as file:  # any other name: go by the first bytes
        try:
            _identify(file, "")
        except UnidentifiedImageError:
            return False
        except Exception:  # it starts as a picture does, so decoding will report the trouble
            file.seek(0)
            return not file.read(32).isascii()  # unless it is text, such as "BMW photos"
    return True
