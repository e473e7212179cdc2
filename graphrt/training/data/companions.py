"""What the files beside a model say about its pictures and classes: Hugging Face's and PaddleX's."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.training.data.tables import lines_of


def beside(model: Path, name: str) -> Path | None:
    """Hugging Face keeps ONNX files one folder down."""
    folder = model.absolute().parent
    folders = [folder, folder.parent] if folder.name == "onnx" else [folder]
    return next((each / name for each in folders if (each / name).is_file()), None)


def list_beside(model: Path, key: str) -> Path:
    """Paddle's files have no metadata, so `labels` or `character` goes here, one on each line."""
    return model.with_name(f"{model.stem}.{key}.txt")


def classes_as_metadata(model: Path) -> dict[str, str]:
    """What the files beside a Paddle model call its classes."""
    labels, entries = class_names(model, {}), characters(model, {})
    found = {"labels": labels and json.dumps(labels, ensure_ascii=False), "character": entries and "\n".join(entries)}
    return {key: text for key, text in found.items() if text}


def picture_settings(model: Path) -> tuple[dict[str, Any], Path | None]:
    """Fields of `Preprocessing`, and the file that they are from."""
    for name, settings in (("preprocessor_config.json", _hugging_face), ("inference.yml", _paddlex)):
        if path := beside(model, name):
            with _understanding(path):
                return settings(read_config(path)), path
    return {}, None


def class_names(model: Path, metadata: Mapping[str, str]) -> list[str] | None:
    with suppress(KeyError, ValueError):
        if isinstance(labels := json.loads(metadata["labels"]), list):
            return list(map(str, labels))
    if path := beside(model, "inference.yml"):
        with _understanding(path):
            if holder := label_holder(read_config(path)):
                return list(map(str, holder["label_list"]))
    if path := beside(model, "config.json"):
        with suppress(GraphrtError, KeyError, TypeError):  # Many programs have a config.json.
            names = read_config(path)["id2label"]
            return [str(names[str(number)]) for number in range(len(names))]
    return _listed(model, "labels")


def characters(model: Path, metadata: Mapping[str, str]) -> list[str] | None:
    if "character" in metadata:
        return metadata["character"].splitlines()
    if path := beside(model, "inference.yml"):
        with _understanding(path):
            if entries := (read_config(path).get("PostProcess") or {}).get("character_dict"):
                return list(map(str, entries))
    return _listed(model, "character")


def _listed(model: Path, key: str) -> list[str] | None:
    path = list_beside(model, key)
    return [line.rstrip("\r\n") for line in lines_of(path)] if path.is_file() else None


def label_holder(config: dict[str, Any]) -> dict[str, Any] | None:
    """The step of an inference.yml that lists the classes."""
    steps = (config.get("PostProcess") or {}).values()
    return next((step for step in steps if isinstance(step, dict) and "label_list" in step), None)


def read_config(path: Path) -> dict[str, Any]:
    parse = json.loads if path.suffix == ".json" else require("yaml", extra="pictures").safe_load
    try:
        return dict(parse(path.read_bytes()))
    except Exception as error:  # The parsers' errors share no base.
        raise GraphrtError(f"Cannot read {path}: {' '.join(str(error).split())}. Mend it, or move it away.") from error


@contextmanager
def _understanding(path: Path) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, IndexError, TypeError, ValueError, ZeroDivisionError) as error:
        raise GraphrtError(
            f"{path} has a setting of an unknown form ({error!r}). Move it away, and use flags."
        ) from error


def _hugging_face(config: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {"resample": int(config.get("resample", 2))}
    size, crop = config.get("size"), config.get("do_center_crop", "crop_size" in config) and config.get("crop_size")
    shortest = size.get("shortest_edge") if isinstance(size, dict) else None
    if size is not None:
        settings["size"] = _height_width(crop or shortest or size)
        if crop:
            settings["centre"] = min(settings["size"]) / min(_height_width(shortest or size))
            settings["stretch"] = isinstance(size, dict) and not shortest
        elif config.get("crop_pct") and min(settings["size"]) < 384:
            settings |= {"centre": float(config["crop_pct"]), "stretch": False}
        elif shortest and not config.get("crop_pct"):
            settings["stretch"] = False
    scale = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    normalised = config.get("do_normalize", True) and "image_mean" in config
    mean, std = (config["image_mean"], config["image_std"]) if normalised else (0, 1)
    return settings | _normalisation(mean, std, scale) | {"bgr": bool(config.get("do_flip_channel_order"))}


def _paddlex(config: dict[str, Any]) -> dict[str, Any]:
    listed = (config.get("PreProcess") or {}).get("transform_ops") or []
    steps = {name: options or {} for step in listed for name, options in step.items()}
    settings: dict[str, Any] = {}
    if decode := steps.get("DecodeImage"):
        settings["bgr"] = decode.get("img_mode", "RGB") == "BGR" or decode.get("to_rgb") is False
    if "RecResizeImg" in steps:
        settings["size"] = _height_width(steps["RecResizeImg"]["image_shape"][1:])
    if resize := steps.get("ResizeImage"):
        whole = _height_width(resize.get("resize_short") or resize["size"])[::-1]  # PaddleClas writes the width first.
        size = _height_width(steps["CropImage"]["size"])[::-1] if "CropImage" in steps else whole
        settings |= {"size": size, "centre": min(size) / min(whole), "stretch": not resize.get("resize_short")}
    if normalise := steps.get("NormalizeImage"):
        top, _, bottom = str(normalise.get("scale") or "1/255").partition("/")
        settings |= _normalisation(normalise["mean"], normalise["std"], float(top) / float(bottom or 1))
    return settings


def _height_width(size: Any) -> tuple[int, int]:
    height, width = (
        (size["height"], size["width"]) if isinstance(size, dict) else size if type(size) is list else [size] * 2
    )
    if min(int(height), int(width)) < 1:
        raise ValueError(f"the size {size}")
    return int(height), int(width)


def _normalisation(mean: Any, std: Any, scale: float) -> dict[str, tuple[float, ...]]:
    """The mean and deviation for pixels from 0 to 1, where the file has them for pixels times `scale`."""
    lists = {"mean": mean, "std": std}
    return {k: tuple(float(n) / (255 * scale) for n in (v if type(v) is list else [v])) for k, v in lists.items()}
