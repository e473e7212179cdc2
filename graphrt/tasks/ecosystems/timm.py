"""The config.json of timm, as its transform for evaluation reads it."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphrt.errors import GraphrtError
from graphrt.tasks.ecosystems.files import Parts, Unsupported, beside, picture_of, read_config, understanding
from graphrt.tasks.recipe import PILLOW_FILTERS, class_list

_DEFAULTS: dict[str, Any] = {"input_size": [3, 224, 224], "crop_pct": 0.875, "crop_mode": "center"}
_DEFAULTS |= {"interpolation": "bicubic", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def read(model: Path | None, _: Mapping[str, str]) -> Parts:
    try:
        config = read_config(path := beside(model, "config.json"))
    except GraphrtError:  # Many programs have a config.json.
        return
    if path is None or not ("pretrained_cfg" in config or {"architecture", "input_size"} <= config.keys()):
        return
    with understanding(path):
        given = config.get("pretrained_cfg", config)
        yield path, {"classes": class_list(config.get("label_names") or given.get("label_names"))}
        settings = _DEFAULTS | {name: value for name, value in given.items() if value}
        for name, known in (("crop_mode", ("center", "squash")), ("interpolation", PILLOW_FILTERS)):
            if settings[name] not in known:
                raise Unsupported(name, settings[name])
        size, keeps_proportions = settings["input_size"][1:], settings["crop_mode"] == "center"
        picture = picture_of(
            size=size,
            fit="cover" if keeps_proportions else "stretch",
            scaled=[math.floor(side / settings["crop_pct"]) for side in size],
            round_size=keeps_proportions and size[0] != size[1],
            round_crop=True,
            resample=settings["interpolation"],
            mean=settings["mean"],
            std=settings["std"],
        )
        yield path, picture
