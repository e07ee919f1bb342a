"""Decoding a large JPEG at a half, a quarter or an eighth of its size, where that is enough."""

import math

from PIL import Image

from minidl.data import appearance
from minidl.data import pixels as px
from minidl.data.transforms import Resize

# Decoded pixels for each one wanted, along each side, which leaves the resize room to antialias.
# Bicubic keeps finer detail, and the pretrained models, which use it, notice the loss of that.
ROOM = {"bilinear": 1.5, "bicubic": 3}
LEAST_PIXELS = 10**6  # a smaller picture is quick to decode, and keeps its exact pixels

Turn = Image.Transpose
SIDEWAYS = (Turn.ROTATE_90, Turn.ROTATE_270, Turn.TRANSPOSE, Turn.TRANSVERSE)
# The turns that bring the stored right or bottom edge to the left, and to the top.
TO_LEFT = (Turn.FLIP_LEFT_RIGHT, Turn.ROTATE_180, Turn.ROTATE_270, Turn.TRANSVERSE)
TO_TOP = (Turn.FLIP_TOP_BOTTOM, Turn.ROTATE_180, Turn.ROTATE_90, Turn.TRANSVERSE)


def draft(image: Image.Image, resize: Resize | None) -> px.Original | None:
    """Have a JPEG that is not loaded yet decode no larger than `resize` needs."""
    if not (resize and resize.resample in ROOM and image.format in ("JPEG", "MPO")):
        return None
    turn, stored = appearance.turn_of(image), image.size
    height, width = stored if turn in SIDEWAYS else stored[::-1]
    source, scaled, _ = px.frame((height, width), px.check_size(resize.size), resize.crop)
    most = min(source[2] / scaled[0], source[3] / scaled[1]) / ROOM[resize.resample]
    if most < 2 or height * width < LEAST_PIXELS:
        return None
    scale = min(2 ** int(math.log2(most)), 8)
    image.draft(None, (stored[0] // scale, stored[1] // scale))
    # The last row and column are only partly picture, unless the scale divides the size.
    top, left = -height % scale * (turn in TO_TOP), -width % scale * (turn in TO_LEFT)
    return px.Original(height, width, scale, top, left)
