"""Finding and reading the settings that lie beside a model."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.formats.reading import reading
from graphrt.tasks.fields import checked
from graphrt.tasks.recipe import LONGEST_TOKENIZER, Picture, Text

Parts: TypeAlias = Iterator[tuple[Path | str, dict[str, Any]]]


class Unsupported(Exception):
    """Holds the name and the value of a setting that we cannot follow."""


def beside(model: Path | None, name: str) -> Path | None:
    """Hugging Face keeps ONNX files one folder down."""
    if model is None:
        return None
    folder = model.absolute().parent
    folders = [folder, folder.parent] if folder.name == "onnx" else [folder]
    return next((each / name for each in folders if (each / name).is_file()), None)


def read_text(path: Path) -> str:
    with reading(path) as file:
        data = file.read(LONGEST_TOKENIZER + 1)
    if len(data) > LONGEST_TOKENIZER:
        raise GraphrtError(f"{path} is larger than the limit of {LONGEST_TOKENIZER:,} bytes.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise GraphrtError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error


def read_config(path: Path | None, kind: type = dict) -> Any:
    """The content of a JSON or YAML file. Without a file, it is empty."""
    if path is None:
        return kind()
    content = read_text(path)
    if path.suffix == ".json":
        parse: Any = json.loads
    else:
        parse = require("yaml", extra="pictures").safe_load
    try:
        return kind(parse(content))
    except Exception as error:  # The parsers' errors share no base.
        raise GraphrtError(f"Cannot read {path}: {' '.join(str(error).split())}. Mend it, or move it away.") from error


@contextmanager
def understanding(origin: Path | str) -> Iterator[None]:
    """Name the file in whatever goes wrong with its settings."""
    try:
        yield
    except Unsupported as error:
        name, value = error.args
        raise GraphrtError(f"{origin} has the setting {name} = {value!r:.60}, which graphrt cannot follow.") from None
    except GraphrtError as error:
        raise GraphrtError(f"{origin} cannot be followed. {error}") from error
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise GraphrtError(f"{origin} has a setting of an unknown form ({error!r:.200}).") from error


def picture_of(**settings: Any) -> dict[str, Picture]:
    return {"picture": checked(Picture, settings, "picture setting")}


def text_of(**settings: Any) -> dict[str, dict[str, Any]]:
    """Several files each give a part of the settings for texts."""
    checked(Text, settings, "text setting")
    return {"text": {name: value for name, value in settings.items() if value is not None}}


def normalisation(mean: Any, std: Any, scale: float) -> dict[str, list[float]]:
    """The mean and deviation for pixels from 0 to 1, where the file has them for pixels times `scale`."""
    lists = {"mean": mean, "std": std}
    return {k: [float(n) / (255 * scale) for n in (v if type(v) is list else [v])] for k, v in lists.items()}
