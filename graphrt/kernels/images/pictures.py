"""Decoding pictures, which needs the `pictures` extra."""

import io
from typing import Literal

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.ir.facts import Fact
from graphrt.kernels.base import Host
from graphrt.kernels.table import op

_FORMATS = ("JPEG", "PNG", "BMP", "JPEG2000", "TIFF", "WEBP", "PPM")  # Some others would start another program.


@op(types=lambda *, channels: Fact("uint8", (None, None, 1 if channels == "grey" else 3)))
def decode_image(data: Host, *, channels: Literal["rgb", "bgr", "grey"] = "rgb") -> np.ndarray:
    """The uint8 [height, width, channels] of a picture file's bytes. One that cannot be read has no rows or columns."""
    if data.dtype != np.uint8:
        raise GraphrtError("It takes the bytes of a file, as uint8.")
    pillow = require("PIL.Image", extra="pictures")
    try:
        with pillow.open(io.BytesIO(data.tobytes()), formats=_FORMATS) as picture:
            pixels = np.atleast_3d(picture.convert("L" if channels == "grey" else "RGB"))
    except (OSError, ValueError, SyntaxError):
        return np.zeros((0, 0, 1 if channels == "grey" else 3), np.uint8)
    return pixels[..., ::-1] if channels == "bgr" else pixels
