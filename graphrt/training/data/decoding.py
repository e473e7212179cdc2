"""Picture files, as they look to a person: upright, in 8 bits, and on white where they are transparent."""

import io
import re
from typing import Any

import numpy as np
import xxhash

from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.formats.reading import reading

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")  # None of these runs a program.
_SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|a?png|bmp|dib|gif|tiff?|webp|p[pgbn]m|avif|jp2|hei[cf])\Z", re.IGNORECASE)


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


def checked(path: str) -> bytes:
    """A digest of the file, once all of it has been decoded."""
    data = _bytes_of(path)
    _decoded(path, data, "L", 1)
    return xxhash.xxh3_64_digest(data)


def decoded(path: str, mode: str, side: int) -> Any:
    """A Pillow image in `mode`. A large JPEG is decoded smaller, but with no side under `side`."""
    return _decoded(path, _bytes_of(path), mode, side)


def _bytes_of(path: str) -> bytes:
    with reading(path) as file:
        return file.read()


def _opened(file: Any) -> Any:
    pillow = require("PIL.Image", extra="pictures")
    pillow.init()
    return pillow.open(file, formats=[name for name in _FORMATS if name in pillow.OPEN])


def _decoded(path: str, data: bytes, mode: str, side: int) -> Any:
    pillow, operations = require("PIL.Image", extra="pictures"), require("PIL.ImageOps", extra="pictures")
    try:
        picture = _opened(io.BytesIO(data))
        picture.draft(None, (side, side))
        picture = operations.exif_transpose(picture)
        if picture.mode.startswith("I") or picture.mode == "F":
            picture = pillow.fromarray(_eight_bits(np.asarray(picture), picture.mode))
        if picture.has_transparency_data:
            picture = pillow.alpha_composite(pillow.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture.convert(mode)
    except pillow.UnidentifiedImageError:
        found = "an empty file" if not data else f"not a picture in any of the formats {', '.join(_FORMATS)}"
        raise GraphrtError(f"{path} is {found}.") from None
    except Exception as error:  # Pillow's plugins raise many kinds.
        raise GraphrtError(f"{path} cannot be decoded: {error}.") from error


def _eight_bits(pixels: np.ndarray, mode: str) -> np.ndarray:
    """Pillow would clip these to 255. White is 65535 in 16 bits; a wider type is judged by its brightest pixel."""
    whites = (65535,) if mode.startswith("I;16") else (1, 255, 65535) if mode == "F" else (255, 65535)
    white = next((white for white in whites if pixels.max() <= white), pixels.max())
    return np.rint(np.clip(np.nan_to_num(pixels * (255 / white)), 0, 255)).astype(np.uint8)
