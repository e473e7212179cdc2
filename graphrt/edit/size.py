"""Let a model that was exported for pictures of one size take others."""

from collections.abc import Sequence
from dataclasses import replace

from graphrt.edit.graph import derived, evaluated, require_model
from graphrt.edit.growth import refuse_hidden_counts
from graphrt.edit.names import dim_names, unused_name, without
from graphrt.edit.resizing import SIDES, Resized
from graphrt.edit.samples import agree, drawn, first_run
from graphrt.errors import GraphrtError
from graphrt.ir import Dim, Program
from graphrt.ir.schema import is_random
from graphrt.model import Model
from graphrt.passes.prune import prune


def free_size(model: Model, size: Sequence[int] | None = None) -> Model:
    """A model that takes pictures of any height and width that its layers fit, or else of just `size`.

    The picture is the first input of rank 4. Other inputs that end in its height and width, such as masks, follow it.
    """
    program = require_model(model).program
    if size is not None and not (len(size) == 2 and all(type(n) is int and n > 0 for n in size)):
        raise GraphrtError(f"`size` is a height and a width, such as (640, 480), but is {size!r}.")
    try:
        axes = _picture_axes(program)
        run = first_run(program, model.params)
        resized = Resized(model, axes, run[0] if run else 224)
        names = [unused_name(kind, dim_names(program)) for kind in SIDES]
        new = _declaring(resized.finish(), axes, size or names, only_fixed=size is None)
        if run and not any(map(is_random, program.ops)):
            _check(model, new, axes, *run, size)
        name, places = next(iter(axes.items()))
        if any(type(resized.source.facts[name].dim(axis)) is int for axis in places):
            refuse_hidden_counts(resized)
    except GraphrtError as error:
        raise GraphrtError(f"Cannot free the size. {error}") from error
    return derived(model, without(replace(prune(new), inputs=new.inputs), ["imgsz"]), model.params)


def _picture_axes(program: Program) -> dict[str, tuple[int, int]]:
    shapes = {name: type_.shape for name, type_ in program.inputs if type_.shape and not type_.sequence}
    if not (name := next((name for name, shape in shapes.items() if len(shape) == 4), "")):
        raise GraphrtError("The model has no input of rank 4, so it takes no pictures.")
    shape = shapes[name]
    first = 1 if shape[3] in (1, 3, 4) and shape[1] not in (1, 3, 4) else 2
    others = {
        other: len(dims) for other, dims in shapes.items() if len(dims) > 2 and dims[-2:] == shape[first : first + 2]
    }
    return {name: (first, first + 1)} | {other: (rank - 2, rank - 1) for other, rank in others.items() if other != name}


def _declaring(program: Program, axes: dict[str, tuple[int, int]], size: Sequence[Dim], only_fixed: bool) -> Program:
    """The program for pictures of `size`."""
    shapes = {name: list(type_.shape or ()) for name, type_ in program.inputs if name in axes}
    for name, dims in shapes.items():
        for axis, n in zip(axes[name], size, strict=True):
            dims[axis] = n if isinstance(dims[axis], int) or not only_fixed else dims[axis]
    return program.with_shapes(shapes)


def _check(
    model: Model, new: Program, axes: dict[str, tuple[int, int]], other: int, wanted: dict, size: Sequence[int] | None
) -> None:
    """It gives what it gave at the export's size, and runs at another."""
    inputs, (name, places) = drawn(model.program, other, 0), next(iter(axes.items()))
    height, width = (inputs[name].shape[axis] for axis in places)
    found = evaluated(_declaring(new, axes, (height, width), False), model.params, inputs)
    if wrong := [name for name in wanted if not agree(found[name], wanted[name])]:
        raise GraphrtError(f"At the export's own size, output {wrong[0]!r} would change.")
    larger = _declaring(new, axes, size := size or (2 * height, width), False)
    try:
        evaluated(larger, model.params, drawn(larger, other, 0))
    except GraphrtError as error:
        raise GraphrtError(f"At {size[0]} x {size[1]} it does not run: {error}") from error
