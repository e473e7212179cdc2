"""The metadata of Ultralytics' exports. `read_recipe` reads their `names`."""

from collections.abc import Mapping
from pathlib import Path

from graphrt.tasks.ecosystems.files import Parts, picture_of, understanding
from graphrt.tasks.recipe import literal

TASK_NAMES = {"classify": "classification", "detect": "detection"}
_ORIGIN = "the model's metadata"


def read(_: Path | None, metadata: Mapping[str, str]) -> Parts:
    if not {"imgsz", "task"} <= metadata.keys():
        return
    task = metadata["task"][:40]
    yield _ORIGIN, {"task": TASK_NAMES.get(task, f"Ultralytics' {task}")}
    if task == "classify":
        geometry = {"fit": "cover", "round_crop": True}
    else:
        geometry = {"fit": "letterbox", "fill": 114, "resample": "opencv_linear", "round_size": True}
    with understanding(_ORIGIN):
        yield _ORIGIN, picture_of(size=literal(metadata["imgsz"]), mean=0, std=1, **geometry)
