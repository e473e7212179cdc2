"""Pictures, as they look to a person: upright, in 8 bits, and on white where they are transparent."""

import io
import os
import re
from typing import Any

import numpy as np
import xxhash

from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.formats.reading import reading

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")  # None of these runs a program.
_SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|a?png|bmp|dib|gif|tiff?|webp|p[pgbn]m|avif|jp2|hei[cf])\Z", re.IGNORECASE)
_ORIENTATION = 0x0112


def has_picture_suffix(name: str) -> bool:
    return bool(_SUFFIX.search(name))


def is_picture(path: str) -> bool:
    """By its name, even if it is damaged; or else by its first bytes."""
    if has_picture_suffix(path):
        return True
    try:
        with reading(path) as file:
            _opened(file)
    except Exception:  # Pillow's plugins raise many kinds.
        return False
    return True


def checked(item: Any) -> int:
    """64 bits that copies of a picture share, once all of it has been decoded."""
    picture = decoded(item, "RGB", 32)
    return xxhash.xxh3_64_intdigest(picture.tobytes(), picture.width)


def decoded(item: Any, mode: str, side: int | None = None) -> Any:
    """A path or a Pillow picture, as one in `mode`. With `side`, a large JPEG is decoded smaller, down to that."""
    pillow, data = require("PIL.Image", extra="pictures"), None
    if isinstance(item, str | os.PathLike):
        with reading(item) as file:
            name, data = os.fspath(item), file.read()
    elif isinstance(item, pillow.Image):
        name = getattr(item, "filename", "") or "The picture"
    else:
        raise GraphrtError(f"The model takes a picture's path or a Pillow picture, but got a {type(item).__name__}.")
    try:
        picture = item if data is None else _opened(io.BytesIO(data))
        if side and data:
            picture.draft(None, (side, side))
        picture.load()
        if not (picture.width and picture.height):
            raise ValueError("it has no pixels")
        if picture.getexif().get(_ORIENTATION, 1) != 1:
            picture = require("PIL.ImageOps", extra="pictures").exif_transpose(picture)
        if picture.mode.startswith("I") or picture.mode == "F":
            picture = pillow.fromarray(_eight_bits(np.asarray(picture), picture.mode))
        if picture.has_transparency_data:
            picture = pillow.alpha_composite(pillow.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture if picture.mode == mode else picture.convert(mode)
    except pillow.UnidentifiedImageError:
        found = "an empty file" if not data else f"not a picture in any of the formats {', '.join(_FORMATS)}"
        raise GraphrtError(f"{name} is {found}.") from None
    except Exception as error:  # Pillow's plugins raise many kinds.
        raise GraphrtError(f"{name} cannot be decoded: {error}.") from error


def as_stored(path: str) -> Any:
    """A picture with the very values of its file, as a mask needs. It is only turned upright."""
    with reading(path) as file:
        try:
            (picture := _opened(file)).load()
            require("PIL.ImageOps", extra="pictures").exif_transpose(picture, in_place=True)
        except Exception as error:  # Pillow's plugins raise many kinds.
            raise GraphrtError(f"{path} cannot be decoded: {error}.") from error
    return picture


def _opened(file: Any) -> Any:
    pillow = require("PIL.Image", extra="pictures")
    pillow.init()
    return pillow.open(file, formats=[name for name in _FORMATS if name in pillow.OPEN])


def _eight_bits(pixels: np.ndarray, mode: str) -> np.ndarray:
    """Pillow would clip these to 255. White is 65535 in 16 bits. A wider type is judged by the bulk of its pixels."""
    finite = pixels[np.isfinite(pixels)]
    low, high = np.percentile(finite, [1, 99]) if finite.size else (0, 0)
    whites = (65535,) if mode.startswith("I;16") else (1, 255, 65535) if mode == "F" else (255, 65535)
    white = next((white for white in whites if high <= 1.1 * white), whites[-1])
    levels = np.rint(np.clip(np.nan_to_num(pixels * (255 / white)), 0, 255)).astype(np.uint8)
    is_black = levels.max() < 8 and len(np.unique(finite)) > 8 * (int(levels.max()) + 1)
    if is_black or low < -0.1 * white or high > 1.1 * white:
        raise ValueError(
            f"its values span {low:.4g} to {high:.4g}, so it is not clear what white is. Save it in 8 bits"
        )
    return levels
