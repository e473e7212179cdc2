"""The inference.yml of Paddle's toolkits. Paddle's files have no metadata, so ours lies beside them too."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphrt.formats.durable import write_bytes
from graphrt.ir.metadata import INPUT_METADATA, TASK
from graphrt.tasks.ecosystems import files
from graphrt.tasks.ecosystems.files import Parts, Unsupported, beside, read_config, understanding
from graphrt.tasks.recipe import LONGEST_LINE, OPENCV_FILTERS, PILLOW_FILTERS, class_list, read_recipe

_WITHOUT_EFFECT = ("ToCHWImage", "Permute", "KeepKeys", "MultiLabelEncode", "CTCLabelEncode", "ClsLabelEncode")
_OPENCV = dict(zip(("nearest", "bilinear", "bicubic"), OPENCV_FILTERS, strict=True)) | dict(enumerate(OPENCV_FILTERS))


def store_beside(model: Path, metadata: Mapping[str, str]) -> list[Path]:
    """Write the files that stand for `metadata`: the classes, one on each line, and the rest of the recipe."""
    recipe = {key: metadata[key] for key in (TASK, *INPUT_METADATA) if key in metadata}
    contents = {
        "labels.txt": "\n".join(read_recipe(metadata).classes),
        "character.txt": metadata.get("character"),
        "recipe.txt": (recipe or _named(model, "recipe.txt").exists()) and json.dumps(recipe),  # Not an old model's.
    }
    written = {_named(model, name): content for name, content in contents.items() if content}
    for path, content in written.items():
        write_bytes(path, f"{content}\n".encode())
    return list(written)


def stored_beside(model: Path) -> dict[str, str]:
    """The metadata that `store_beside` wrote."""
    names = ("labels", "character", "recipe")
    texts = {name: files.read_text(path) for name in names if (path := _named(model, f"{name}.txt")).is_file()}
    metadata: dict[str, str] = {}
    if "recipe" in texts:
        with understanding(_named(model, "recipe.txt")):
            metadata |= {key: str(value) for key, value in json.loads(texts["recipe"]).items()}
    if "labels" in texts:
        metadata["labels"] = json.dumps(texts["labels"].splitlines(), ensure_ascii=False)
    return metadata | ({"character": "\n".join(texts["character"].splitlines())} if "character" in texts else {})


def read(model: Path | None, _: Mapping[str, str]) -> Parts:
    if not (path := beside(model, "inference.yml") or beside(model, "infer_cfg.yml")):
        return
    config = read_config(path)
    with understanding(path):
        after = config.get("PostProcess") or {}
        holder = next((s for s in (config, *after.values()) if isinstance(s, dict) and "label_list" in s), {})
        task = "multilabel" if "MultiLabelThreshOutput" in after else None
        lists = {"classes": class_list(holder.get("label_list")), "characters": class_list(after.get("character_dict"))}
        yield path, lists | {"task": task}
        listed = (config.get("PreProcess") or {}).get("transform_ops") or []
        steps = {name: options or {} for step in listed for name, options in step.items()}
        if steps := steps or {step["type"]: step for step in config.get("Preprocess") or []}:
            yield path, _picture(steps)


def _named(model: Path, ending: str) -> Path:
    return model.with_name(f"{model.stem}.{ending}")


def _picture(steps: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    settings: dict[str, Any] = {"mean": 0, "std": 1 / 255}
    for name, step in steps.items():
        if name == "DecodeImage":
            settings["bgr"] = step.get("img_mode", "RGB") == "BGR" or step.get("to_rgb") is False
        elif name in ("RecResizeImg", "ClsResizeImg"):
            settings |= {"size": step["image_shape"][1:], "fit": "line", "resample": "opencv_linear"}
            settings |= {"mean": 0.5, "std": 0.5, "longest": LONGEST_LINE if name == "RecResizeImg" else None}
        elif name == "ResizeImage":
            settings |= {"resample": _filter(step.get("interpolation") or "bilinear", step.get("backend", "cv2"))}
            if short := step.get("resize_short"):
                settings |= {"size": short, "fit": "shortest", "round_size": True}
            else:
                settings["size"] = _height_width(step["size"])
        elif name == "CropImage":
            fit = "cover" if settings.get("fit") == "shortest" else "stretch"
            settings |= {"fit": fit, "scaled": settings["size"], "size": _height_width(step["size"])}
        elif name == "Resize":
            size, resample = step["target_size"], _filter(step.get("interp", 1), "cv2")
            by_sides = {"fit": "shortest", "size": min(size), "longest": max(size), "round_size": True}
            settings |= (by_sides if step.get("keep_ratio") else {"size": size}) | {"resample": resample}
        elif name == "NormalizeImage":
            settings |= _values(step)
        elif name not in _WITHOUT_EFFECT and not (name == "PadStride" and _needs_no_padding(settings, step["stride"])):
            raise Unsupported(name, step)
    return files.picture_of(**settings)


def _values(step: Mapping[str, Any]) -> dict[str, list[float]]:
    top, _, bottom = str(step.get("scale") or ("1/255" if step.get("is_scale", True) else 1)).partition("/")
    mean, std = (0, 1) if step.get("norm_type") == "none" else (step["mean"], step["std"])
    return files.normalisation(mean, std, float(top) / float(bottom or 1))


def _filter(name: str | int, backend: str) -> str:
    name = name.lower() if isinstance(name, str) else name
    if backend.lower() == "pil" and name in PILLOW_FILTERS:
        return str(name)
    if backend.lower() != "cv2" or name not in _OPENCV:
        raise Unsupported("interpolation", f"{name} of {backend}")
    return _OPENCV[name]


def _needs_no_padding(settings: Mapping[str, Any], stride: int) -> bool:
    return stride <= 0 or ("fit" not in settings and not any(side % stride for side in settings["size"]))


def _height_width(size: Any) -> Any:
    """PaddleClas writes the width first."""
    return size[::-1] if isinstance(size, list) else size
