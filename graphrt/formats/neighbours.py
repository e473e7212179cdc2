"""What a file is, and which models beside it need it. Found from bytes alone, without any importer."""

import mmap
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from graphrt.errors import GraphrtError
from graphrt.formats.reading import kind_of, read_head, reading

ONNX, LEGACY, PIR, PADDLE_WEIGHTS = ".onnx", ".pdmodel", "Paddle .json", ".pdiparams"
FLUID_WEIGHTS = ("__params__", "params")  # What Paddle 1.x folders call their combined weights.
PADDLE_SETTINGS = ("infer_cfg.yml", "deploy.yaml")

_BY_KIND = {
    "program": ".grt",
    "checkpoint": ".safetensors",
    "pytorch": "PyTorch",
    "numpy": ".npz",
    "pickle": "pickle",
    "gguf": "GGUF",
    "hdf5": "HDF5",
    "tflite": ".tflite",
    "ort": ".ort",
}
_BY_START = {
    LEGACY: rb"\x0a[\x80-\xff]{0,4}[\x00-\x7f]\x08\x00\x10\xff",  # A block whose index is 0 and whose parent is -1.
    PIR: rb'.{0,240}?\{\s*"(base_code|regions)"',
    ONNX: rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a]",  # The IR version, then another small field or the graph.
    PADDLE_WEIGHTS: rb"\0{16}[^\0][\0-\x04]\0\0\x08",  # Two versions, no offsets, and the tensor's description.
}
_BY_NAME = {"__model__": LEGACY, "__params__": PADDLE_WEIGHTS}
_BY_SUFFIX = (ONNX, LEGACY, PADDLE_WEIGHTS, ".pdparams")
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x20])")  # An external_data entry.
_FOLDERS_ABOVE = 3  # ONNX data may lie in a folder below its model.


def foreign_format(head: bytes) -> str | None:
    """ONNX, LEGACY, PIR or PADDLE_WEIGHTS, if a file that starts with these bytes is one."""
    return next((name for name, pattern in _BY_START.items() if re.match(pattern, head, re.DOTALL)), None)


def format_at(file: Path) -> str | None:
    """The format of the model or weights in an existing file: by its content, or else by its name."""
    head = read_head(file)
    kind, suffix = kind_of(head), file.suffix.lower()
    if kind in ("empty", "interrupted"):
        return None
    by_name = suffix if suffix in _BY_SUFFIX else _BY_NAME.get(file.name)
    return _BY_KIND.get(kind or "") or foreign_format(head) or by_name


def paddle_weights_names(program: Path) -> list[str]:
    """The names under which a Paddle program's combined weights are looked for, in order."""
    return [f"{program.stem}.pdiparams"] if program.suffix else [*FLUID_WEIGHTS, f"{program.name}.pdiparams"]


def parts_of(model: Path) -> set[Path]:
    """The other files that an ONNX or Paddle model is read from, or would be if they existed."""
    with suppress(GraphrtError, OSError, ValueError):  # What cannot be read is no model that could be broken.
        format_ = format_at(model)
        if format_ in (ONNX, LEGACY, PIR):
            with reading(model) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return set((_onnx_parts if format_ == ONNX else _paddle_parts)(model, content))
    return set()


def users_of(files: list[Path], but: Path | None = None) -> Iterator[tuple[Path, Path]]:
    """Each (file, model that needs it), for files of one real folder. The model `but` and links to it do not count."""
    wanted, folder = set(files), files[0].parent
    any_exists = any(map(os.path.lexists, files))
    above = folder.parents[:_FOLDERS_ABOVE] if any_exists else ()
    candidates = [*_listing(folder), *(f for up in above for f in _listing(up) if f.suffix.lower() == ONNX)]
    for model in candidates:
        if model in wanted or _real(model) == but or (model.suffix.lower() == ONNX and not any_exists):
            continue
        for part in sorted(parts_of(model)):
            for file in wanted & {part, _real(part)}:
                yield file, model


def _onnx_parts(model: Path, content: mmap.mmap) -> Iterator[Path]:
    locations = set()
    for match in _LOCATION.finditer(content):
        length = sum((byte & 127) << 7 * place for place, byte in enumerate(match[1]))
        locations.add(content[match.end() : match.end() + length])
    for location in locations:
        written = PureWindowsPath(os.fsdecode(location))
        if written.parts and not written.anchor and ".." not in written.parts and b"\0" not in location:
            yield model.parent.joinpath(*written.parts)


def _paddle_parts(model: Path, content: mmap.mmap) -> Iterator[Path]:
    combined = paddle_weights_names(model)
    yield from map(model.with_name, (*combined, f"{model.stem}.pdiparams.info", f"{model.stem}.yml", *PADDLE_SETTINGS))
    files = _listing(model.parent)
    if found := [file for file in files if file.stem + file.suffix.lower() in combined]:
        yield from found
        return
    for file in files:  # Paddle 1.x: a file for each tensor, under the tensor's name.
        if content.find(os.fsencode(file.name), 0) >= 0 and read_head(file).startswith(bytes(4)):
            yield file


def _listing(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(file for file in folder.iterdir() if os.path.isfile(file) and not file.match(".graphrt-*.tmp"))
    return []


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
