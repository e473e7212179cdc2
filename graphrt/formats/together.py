"""Replace a model of several files as one, in formats whose readers check nothing.

No rename changes two files, so there is a moment at which the files are of two models. Every reader starts at the
program's file. For that moment it is a notice, which no reader accepts, and the old model is whole in another folder.
"""

import filecmp
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from graphrt.errors import GraphrtError
from graphrt.formats.durable import Draft, check_replaceable, drafting, refuse_replacing
from graphrt.formats.neighbours import LEGACY, ONNX, PIR, format_at, parts_of, users_of
from graphrt.formats.reading import INTERRUPTED, PathLike, as_path, identity, kind_at, old_model_folder, target_of
from graphrt.formats.system import copy_permissions, folder_lock, replace, sync_folder


class ModelDraft:
    """A model that is being written. `file` takes its program, and `path` is where that goes, after any link."""

    def __init__(self, given: Path, program: Draft) -> None:
        self.path, self.file = target_of(given), program.file
        self._given, self._program = given, program
        self._stage = program.path.with_suffix(".files")  # Kept for as long as the locked draft beside it exists.
        self._parts: dict[Path, Path] = {}  # Each other file's place, and its draft.
        self._links: dict[Path, Path] = {}  # Where a reader that comes by a link looks for each.

    @contextmanager
    def beside(self, name: str, seen_as: str | None = None) -> Iterator[BinaryIO]:
        """One more file of the model. `seen_as` is its name beside a link to the program, if that is another."""
        part, seen = self.path.with_name(name), target_of(self._given.parent) / (seen_as or name)
        check_replaceable(part, part)
        if seen != part:
            self._links[seen] = part
        self._stage.mkdir(exist_ok=True)
        self._parts[part] = self._stage / str(len(self._parts))
        with _creating(self._parts[part], like=part) as file:
            yield file

    def _refuse_harm(self, own: set[Path]) -> None:
        """Nothing may be replaced but the files of the old model, `own`, and only if no other model needs them."""
        for seen, part in self._links.items():
            if seen.exists() and not (seen.is_symlink() and target_of(seen) == target_of(part)):
                raise GraphrtError(
                    f"Cannot write {self._given}: it is a link to {self.path}, but {seen} is not a link to {part}, "
                    f"so it would be read instead. Move {seen.name} away, or choose another name."
                )
        for part, model in users_of(list(self._parts), but=self.path):
            if not (part.exists() and filecmp.cmp(part, self._parts[part], shallow=False)):
                raise GraphrtError(
                    f"Cannot write {self._given}: that would replace {part}, which belongs to {model}. "
                    "Choose another name or folder."
                )
        for part in self._parts.keys() - own:
            if part.exists() and (found := format_at(part)) in (".grt", ".safetensors", ONNX, LEGACY, PIR):
                raise GraphrtError(
                    f"Cannot write {self._given}: that would replace {part}, a {found} file. Choose another name."
                )

    def _publish(self) -> None:
        """Call it under the folder's lock."""
        old = old_model_folder(self.path)
        if self._parts:
            own = parts_of(self.path)
            self._refuse_harm(own)
            if self.path.exists() and kind_at(self.path) != "interrupted":
                self._swap(own, old)
            else:  # Nothing opens now, and nothing will until the program comes.
                self._place_all()
        else:
            self._program.publish(self.path)
        shutil.rmtree(old, ignore_errors=True)

    def _swap(self, own: set[Path], old: Path) -> None:
        shutil.rmtree(old, ignore_errors=True)  # The model in place is whole, so what a killed writer kept is spare.
        try:
            _keep(sorted(filter(os.path.lexists, own | self._parts.keys())) + [self.path], self.path.parent, old)
            with _creating(notice := self._stage / "notice", like=self.path) as file:
                file.write(INTERRUPTED + b" The model from before is in the folder " + os.fsencode(old.name) + b"\n")
            Draft(file, notice).publish(self.path)
            self._place_all()
        except BaseException:
            if self._program.path.exists():  # Else the new model is in place already.
                with suppress(OSError, GraphrtError):
                    self._restore(old)
            raise

    def _place_all(self) -> None:
        for part, draft in self._parts.items():
            replace(draft, part)
        for seen, part in self._links.items():
            seen.unlink(missing_ok=True)
            seen.symlink_to(os.path.relpath(part, seen.parent))
        for folder in {file.parent for file in (*self._parts, *self._links)}:
            sync_folder(folder)
        self._program.publish(self.path)

    def _restore(self, old: Path) -> None:
        """Put the old model back, its program last. It stays whole in `old` until that is done."""

        def put_back(file: Path) -> None:
            _duplicate(old / file.name, self._stage / "back")
            replace(self._stage / "back", file)

        if kind_at(self.path) == "interrupted":
            for part, draft in self._parts.items():
                if not draft.exists():
                    put_back(part) if os.path.lexists(old / part.name) else part.unlink()
            sync_folder(self.path.parent)
            put_back(self.path)
            sync_folder(self.path.parent)
        shutil.rmtree(old)


@contextmanager
def replacing_model(path: PathLike, format_: str) -> Iterator[ModelDraft]:
    """A draft that replaces the model at `path`, with all its files, if the block ends without an exception.

    `format_` is the program's: ONNX, LEGACY or PIR.
    """
    refuse_replacing(path, format_)
    with drafting(path) as program:
        model = ModelDraft(as_path(path), program)
        for stage in model.path.parent.glob(".graphrt-*.files"):
            if not stage.with_suffix(".tmp").exists():
                shutil.rmtree(stage, ignore_errors=True)
        try:
            yield model
            program.sync()
            with folder_lock(model.path.parent):
                model._publish()
        finally:
            shutil.rmtree(model._stage, ignore_errors=True)


def refuse_changed(source: Path, before: object) -> None:
    """After a model's files have been copied. `before` was its program's `identity` before they were first read."""
    if identity(source) != before:
        raise GraphrtError(f"{source} was replaced while it was being copied, so nothing was written. Try again.")


def is_same_file(one: Path, other: Path) -> bool:
    """Whether both paths lead to one entry of one folder. A hard link elsewhere survives a replacement."""
    return one.exists() and one.samefile(other) and target_of(one).parent.samefile(target_of(other).parent)


@contextmanager
def _creating(path: Path, like: Path) -> Iterator[BinaryIO]:
    """A new file with the permissions of `like`, synced and closed: a model may have more than a process can open."""
    with path.open("xb") as file:
        copy_permissions(like, file, path)
        yield file
        Draft(file, path).sync()


def _keep(files: list[Path], folder: Path, old: Path) -> None:
    copies = [old / file.relative_to(folder) for file in files]
    for file, copy in zip(files, copies, strict=True):
        copy.parent.mkdir(parents=True, exist_ok=True)
        _duplicate(file, copy)
    for changed in {folder, *(copy.parent for copy in copies)}:
        sync_folder(changed)


def _duplicate(file: Path, copy: Path) -> None:
    if file.is_symlink():
        return copy.symlink_to(target_of(file))
    try:
        os.link(file, copy)
    except OSError:  # The file system has no hard links.
        with file.open("rb") as source, _creating(copy, like=file) as target:
            shutil.copyfileobj(source, target)
