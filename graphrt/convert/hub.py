"""Models named hf://OWNER/NAME[/FILE], which huggingface_hub fetches and keeps in its cache."""

import functools
import glob
import re
from pathlib import Path, PurePosixPath

from graphrt.errors import GraphrtError
from graphrt.extras import require

_USUAL = ("model.onnx", "onnx/model.onnx", "inference.json", "inference.pdmodel")
_SETTINGS = (
    "*config*.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "modules.json",
    "chat_template.*",
    "infer*.yml",
)


@functools.cache
def fetched(name: str) -> Path:
    """The model's file on this machine, with its weights and the files that give its recipe beside it."""
    match = re.fullmatch(r"hf://([\w.-]+/[\w.-]+)(?:/(.*?))?/?", name)
    if not match or ".." in name.split("/"):
        raise GraphrtError(f"{name} does not name a model. Write hf://OWNER/NAME, or hf://OWNER/NAME/FILE.")
    hub, (repository, part) = require("huggingface_hub", extra="hub"), match.groups()
    try:
        files, is_offline = hub.list_repo_files(repository), False
    except Exception as error:  # The errors of its HTTP clients share no base.
        files, is_offline = _cached(hub, repository), True
        if not files:
            raise GraphrtError(f"Cannot fetch {name}: {' '.join(str(error).split())}") from error
    file = PurePosixPath(_chosen(name, files, part or ""))
    own = [glob.escape(str(file)) + "*", glob.escape(str(file.with_suffix(""))) + ".pdiparams*"]
    own += [glob.escape(str(file.with_suffix(""))) + ".*.safetensors"] * (file.suffix == ".grt")
    settings = [str(folder / pattern) for folder in file.parents for pattern in _SETTINGS]
    try:
        folder = hub.snapshot_download(repository, allow_patterns=own + settings, local_files_only=is_offline)
    except Exception as error:
        raise GraphrtError(f"Cannot fetch {name}: {' '.join(str(error).split())}") from error
    return Path(folder, file)


def _cached(hub: object, repository: str) -> list[str]:
    try:
        folder = Path(hub.snapshot_download(repository, allow_patterns=[], local_files_only=True))  # type: ignore[attr-defined]
    except OSError:
        return []
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _chosen(name: str, files: list[str], part: str) -> str:
    """`part` is the model's file, its folder, or empty."""
    if part in files:
        return part
    inside = f"{part}/" * bool(part)
    models = [file for file in files if file.endswith((".onnx", ".grt", ".pdmodel", "inference.json"))]
    within = [file for file in models if file.startswith(inside)]
    if found := [inside + file for file in _USUAL if inside + file in files] or within * (len(within) == 1):
        return found[0]
    if not models:
        raise GraphrtError(f"{name} holds no ONNX or Paddle model. Export one, as with `optimum-cli export onnx`.")
    raise GraphrtError(f"{name} does not name one model. Give one of the files {', '.join((within or models)[:12])}.")
