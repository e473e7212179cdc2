"""The files of transformers: config.json, preprocessor_config.json, tokenizer.json and tokenizer_config.json."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from graphrt.errors import GraphrtError
from graphrt.tasks.ecosystems import files
from graphrt.tasks.ecosystems.files import Parts, Unsupported, beside, read_config, understanding
from graphrt.tasks.recipe import MOST_TOKENS, PILLOW_FILTERS, USUAL_LENGTH, class_list

_TASKS = {"multi_label_classification": "multilabel", "regression": "regression"}
_DETECTORS = ("detr", "conditionaldetr", "deformabledetr", "yolos")
_BY_SHORTEST = (  # In these processors, a number as `size` is the short side.
    *("clip", "chineseclip", "bit", "convnext", "levit", "mobilenetv1", "mobilenetv2", "mobilevit", "poolformer"),
    *("vithybrid", *_DETECTORS),
)
_BICUBIC = ("clip", "chineseclip", "bit", "levit", "poolformer", "deit", "beit", "siglip", "blip", "vithybrid")
_STEPS = ("do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_flip_channel_order", "do_flip_channels")
_WITHOUT_EFFECT = ("do_convert_rgb", "do_convert_annotations", "do_reduce_labels")
_OTHER_STEPS = ("pad_size", "keep_aspect_ratio", "size_divisor", "size_divisibility", "feature_size")


def read(model: Path | None, _: Mapping[str, str]) -> Parts:
    config = {}
    with suppress(GraphrtError):  # Many programs have a config.json.
        config = read_config(path := beside(model, "config.json"))
        task = _TASKS.get(str(config.get("problem_type")))
        yield path or "", {"classes": class_list(config.get("id2label")), "task": task}
    if path := beside(model, "tokenizer.json"):
        yield from read_tokenizer(path, config)
    if path := beside(model, "preprocessor_config.json"):
        settings = read_config(path)
        with understanding(path):
            yield path, _picture(settings)


def read_tokenizer(path: Path, config: Mapping[str, Any]) -> Parts:
    """`config` is the model's. A decoder finds its last token by the padding's id there, so that comes first."""
    yield path, {"text": {"tokenizer": (tokenizer := files.read_text(path))}}
    settings = read_config(origin := beside(path, "tokenizer_config.json"))
    special = read_config(beside(path, "special_tokens_map.json"))
    with understanding(origin or path):
        pad_id, token = config.get("pad_token_id"), settings.get("pad_token") or special.get("pad_token")
        if token and (pad_id is None or pad_id < 0):
            pad_id = _id_of(token["content"] if isinstance(token, dict) else token, json.loads(tokenizer))
        limit = settings.get("model_max_length")
        limit = int(limit) if limit and limit <= MOST_TOKENS else None  # A huge number stands for none.
        positions = config.get("max_position_embeddings") or config.get("n_positions")
        part = files.text_of(
            max_length=positions if positions and 0 < positions < (limit or USUAL_LENGTH) else limit,
            pad_id=None if pad_id is None or pad_id < 0 else pad_id,
            pad_left=settings.get("padding_side") == "left",
            cut_left=settings.get("truncation_side") == "left",
        )
        yield origin or path, part


def _id_of(token: str, tokenizer: dict[str, Any]) -> int | None:
    added = {entry["content"]: entry["id"] for entry in tokenizer.get("added_tokens") or ()}
    vocabulary = tokenizer["model"].get("vocab") or {}
    if isinstance(vocabulary, list):
        vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary)}
    return added.get(token, vocabulary.get(token))


def _picture(config: dict[str, Any]) -> dict[str, Any]:
    kind = config.get("image_processor_type") or config.get("feature_extractor_type") or ""
    family = re.sub("(imageprocessor|featureextractor).*", "", kind.lower())
    harmless = (*_STEPS, *_WITHOUT_EFFECT, *(["do_pad"] if family in _DETECTORS else []))  # To the batch's largest.
    for name, value in config.items():
        if value and ((name.startswith("do_") and name not in harmless) or name in _OTHER_STEPS):
            raise Unsupported(name, value)
    for name, usual in (("do_resize", True), ("ensure_multiple_of", 1)):
        if config.get(name, usual) not in (usual, None):
            raise Unsupported(name, config[name])
    resample = config.get("resample", 3 if family in _BICUBIC else 2)
    if resample not in range(len(PILLOW_FILTERS)):
        raise Unsupported("resample", resample)
    bgr = bool(config.get("do_flip_channel_order", config.get("do_flip_channels", family == "mobilevit")))
    values = {name: numbers[:: -1 if bgr else 1] for name, numbers in _values(config, family).items()}
    return files.picture_of(**_geometry(config, family), **values, resample=PILLOW_FILTERS[resample], bgr=bgr)


def _geometry(config: dict[str, Any], family: str) -> dict[str, Any]:
    size, share = config.get("size"), config.get("crop_pct")
    crop = _sides(config["crop_size"]) if config.get("do_center_crop", True) and config.get("crop_size") else None
    if isinstance(size, int) and (family in _BY_SHORTEST or (crop and not family)):
        size = {"shortest_edge": size, "longest_edge": config.get("max_size")}
    if not isinstance(size, dict) or size.get("height"):
        scaled = size and _sides(size)
        if scaled and share:
            scaled, crop = [int(side / share) for side in scaled], crop or scaled
        return {"size": crop or scaled, "scaled": crop and scaled}
    if not (short := size.get("shortest_edge")) or (crop and size.get("longest_edge")):
        raise Unsupported("size", size)
    if family == "convnext":
        share = share or 224 / 256
    if share and not crop and short >= 384:
        return {"size": short}
    if share or family == "levit":
        return {"fit": "cover", "size": crop or short, "scaled": int(short / share if share else 256 / 224 * short)}
    if crop:
        return {"fit": "cover", "size": crop, "scaled": short}
    return {"fit": "shortest", "size": short, "longest": size.get("longest_edge")}


def _values(config: dict[str, Any], family: str) -> dict[str, list[float]]:
    scale = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    if family == "mobilevit" or not config.get("do_normalize", "image_mean" in config):
        mean, std = [0.0] * 3, [1.0] * 3
    elif "image_mean" not in config:
        raise Unsupported("image_mean", None)
    else:
        mean, std = (v if isinstance(v := config[name], list) else [v] for name in ("image_mean", "image_std"))
    if config.get("rescale_offset") and config.get("do_rescale", True):
        mean = [number + 1 for number in mean]
    if config.get("include_top", family == "efficientnet"):  # It divides once more.
        again = config["image_std"] if isinstance(config["image_std"], list) else [config["image_std"]] * len(std)
        std = [first * second for first, second in zip(std, again, strict=True)]
    return files.normalisation(mean, std, scale)


def _sides(size: Any) -> list[int]:
    return [size["height"], size["width"]] if isinstance(size, dict) else size if type(size) is list else [size] * 2
