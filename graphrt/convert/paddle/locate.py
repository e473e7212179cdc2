"""Find the weights that belong to a Paddle program."""

from collections.abc import Collection
from pathlib import Path

from graphrt.errors import GraphrtError
from graphrt.formats.neighbours import paddle_weights_names


def find_weights(program: Path, names: Collection[str]) -> dict[Path, list[str]]:
    """The files that hold the tensors `names`: one for all of them, or in Paddle 1.x one each."""
    if not names:
        return {}
    if combined := combined_weights(program):
        return {combined: list(names)}
    # Only names from the listing are opened, so a variable's name cannot lead out of the folder.
    files = {file.name: file for file in _listing(program.parent)}
    missing = sorted(name for name in names if name not in files or not files[name].is_file())
    if len(missing) == len(names):
        raise GraphrtError(
            f"The weights of {program} are missing: there is no {paddle_weights_names(program)[0]} beside it, "
            f"and no file for its first tensor, {missing[0]!r}. Copy the weights into {program.parent}."
        )
    if missing:
        raise GraphrtError(
            f"{program.parent} has one file for each tensor, but none for {missing[0]!r} ({len(missing)} missing). "
            "Copy the whole model folder."
        )
    return {files[name]: [name] for name in sorted(names)}


def combined_weights(program: Path) -> Path | None:
    return next((file for name in paddle_weights_names(program) if (file := _sibling(program, name))), None)


def _sibling(path: Path, name: str) -> Path | None:
    """The file `name` beside `path`, with its extension in any case."""
    exact = path.parent / name
    if exact.is_file():
        return exact
    files = _listing(path.parent)
    return next((f for f in files if (f.stem, f.suffix.lower()) == (exact.stem, exact.suffix) and f.is_file()), None)


def _listing(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise GraphrtError(f"Cannot read {folder}: {error.strerror}.") from error
