"""A saved model: a .grt, and beside it the checkpoint that it names.

A checkpoint is named after its content, so writing a new one never disturbs the old model. Renaming the .grt into
place is the one step that changes models. Only after that is the old checkpoint removed.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.formats.checkpoint import read_header, read_tensors, write_tensors
from graphrt.formats.checkpoint_header import Header, parse_header
from graphrt.formats.durable import drafting, refuse_replacing
from graphrt.formats.program_file import Binding, binding_in, encode, read_program_file
from graphrt.formats.reading import PathLike, as_path, identity, read_head, reading, target_of
from graphrt.formats.shelf import Shelf
from graphrt.formats.system import copy_permissions, folder_lock, sync_folder
from graphrt.ir import Program, verify

_CHECKPOINT_NAME = re.compile(r"(.*)\.([0-9a-f]{16})\.safetensors", re.DOTALL)


def save_model(program: Program, params: Mapping[str, Any], path: PathLike) -> None:
    """Write the program to `path` and the weights beside it. Whatever happens, `path` holds the old or new model."""
    verify(program)
    target = target_of(path)
    if target.suffix.lower() in (".onnx", ".pdmodel", ".pdiparams", ".pdparams", ".json", ".safetensors"):
        raise GraphrtError(
            f"Cannot write {path}: a model is saved in graphrt's own format or as ONNX, so name it {target.stem}.grt "
            f"or {target.stem}.onnx. `export_weights` writes a Paddle model, and `save_combine` writes weights alone."
        )
    refuse_replacing(path, ".grt")
    with drafting(path) as weights, drafting(path) as model:
        if (previous := _binding_of(target)) is not None:
            copy_permissions(target.parent / previous.file, *weights)
        header = write_tensors(weights.file, params, None, path)
        _check_weights(program, header, f"Cannot write {path}")
        binding = Binding(_checkpoint_name(target, header), str(header.checksum)) if program.params else None
        model.file.write(encode(program, binding, path))
        weights.sync()
        model.sync()
        with folder_lock(target.parent) as locked:
            candidates = {item.file for item in (_binding_of(target), binding) if item is not None}
            synced = False
            try:
                if binding is not None:
                    weights.publish(target.parent / binding.file)
                model.publish(target)
                synced = True
                if locked:  # Otherwise a checkpoint that nothing names may belong to a save in progress.
                    candidates |= _named_after(target)
            finally:
                model.discard()  # An unpublished draft would count as needing its checkpoint.
                with suppress(OSError):
                    _remove_unused(target.parent, candidates, synced)


def load_model(path: PathLike) -> tuple[Program, dict[str, np.ndarray]]:
    """The program and its verified weights, as read-only arrays."""
    while True:
        before = identity(path)
        program, binding = read_program_file(path)
        try:
            return program, _load_weights(program, binding, path)
        except GraphrtError:
            if identity(path) == before:  # Otherwise a save replaced the model, and removed its checkpoint.
                raise


def find_checkpoint(path: PathLike, binding: Binding) -> Path:
    """The checkpoint of the model at `path`: under the name that it was saved with, or else under any other."""
    folders = dict.fromkeys([as_path(path).parent, target_of(path).parent])
    for folder in folders:
        if os.path.lexists(folder / binding.file):
            return folder / binding.file
    for folder in folders:
        for file in sorted(folder.glob("*.[sS][aA][fF][eE][tT][eE][nN][sS][oO][rR][sS]")):
            if _checksum_of(file) == binding.checksum:
                return file
    raise GraphrtError(
        f"The weights of {path} are missing. Put the checkpoint {binding.file!r}, which was saved with it, "
        "in the same folder."
    )


def _load_weights(program: Program, binding: Binding | None, path: PathLike) -> dict[str, np.ndarray]:
    if binding is None:
        if program.params:
            raise GraphrtError(
                f"{path} is a program that was saved without its weights, and it needs {len(program.params)}. "
                "Use graphrt.Model(graphrt.load_program(path), params), and `model.save` to keep them together."
            )
        return {}
    checkpoint = find_checkpoint(path, binding)
    with reading(checkpoint) as file:
        header = parse_header(file, checkpoint)
        if header.checksum != binding.checksum:
            finding = (
                "holds other weights than those"
                if header.checksum
                else "was saved by another program, so may not hold the weights"
            )
            raise GraphrtError(
                f"{checkpoint} {finding} that {path} was saved with. Restore it, or to use "
                "these, call graphrt.Model(graphrt.load_program(model), graphrt.load_combine(checkpoint))."
            )
        _check_weights(program, header, f"{checkpoint} does not fit {path}")
        names = [param.name for param in program.params]
        return read_tensors(file, header, checkpoint, names, shelf=Shelf())


def _check_weights(program: Program, header: Header, problem: str) -> None:
    for name, type_, _ in program.params:
        found = header.tensors[name].type if name in header.tensors else None
        if found is None or (found.shape, found.dtype) != (type_.shape, type_.dtype):
            raise GraphrtError(f"{problem}: the parameter {name!r} must be {type_}, but it is {found or 'missing'}.")
    if extra := header.tensors.keys() - {param.name for param in program.params}:
        raise GraphrtError(f"{problem}: {min(extra)!r} is not a parameter of the program.")


def _stem(target: Path) -> str:
    """The model's name, as text that leaves room in a file name for the checksum."""
    return os.fsencode(target.stem)[:200].decode(errors="ignore").replace("\\", "_")


def _checkpoint_name(target: Path, header: Header) -> str:
    return f"{_stem(target)}.{str(header.checksum)[:16]}.safetensors"


def _named_after(target: Path) -> set[str]:
    """The checkpoints of earlier saves to `target`, those that were killed included."""
    matches = map(_CHECKPOINT_NAME.fullmatch, os.listdir(target.parent))
    return {match[0] for match in matches if match and match[1] == _stem(target)}


def _remove_unused(folder: Path, names: set[str], synced: bool) -> None:
    """Remove each of these checkpoints that we wrote and that no file in the folder, whatever its name, needs."""
    ours = {}
    for name in names:
        match, checksum = _CHECKPOINT_NAME.fullmatch(name), _checksum_of(folder / name)
        if match and checksum and checksum.startswith(match[2]):
            ours[name] = checksum
    for file in sorted(folder.iterdir(), key=lambda file: file.suffix != ".grt"):
        if not ours:
            return
        if file.suffix.lower() == ".grt" and file.is_file() and not os.access(file, os.R_OK):
            return
        if (binding := _binding_of(file)) is not None:
            ours.pop(binding.file, None)
            if not (folder / binding.file).exists():  # It finds its checkpoint by content.
                ours = {name: checksum for name, checksum in ours.items() if checksum != binding.checksum}
    if ours and not synced:
        sync_folder(folder)  # After a power cut, the old .grt must not come back without its weights.
    for name in ours:
        (folder / name).unlink()


def _binding_of(file: Path) -> Binding | None:
    try:
        return binding_in(read_head(file))
    except GraphrtError:
        return None


def _checksum_of(file: Path) -> str | None:
    try:
        return read_header(file).checksum
    except GraphrtError:
        return None
