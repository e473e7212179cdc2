"""Take a part out of a model."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from graphrt.edit.graph import derived, require_model
from graphrt.edit.names import CLASS_METADATA, named_values, nearest, without
from graphrt.errors import GraphrtError
from graphrt.ir import Input, Output, Program, TensorType
from graphrt.ir.graph import Graph
from graphrt.ir.metadata import INPUT_METADATA, TASK
from graphrt.model import Model
from graphrt.passes.heads import Head, find_heads
from graphrt.passes.prune import prune
from graphrt.runtime.inputs import names_in


def cut(model: Model, inputs: Iterable[str] | None = None, outputs: Iterable[str] | None = None) -> Model:
    """The part of `model` that computes the values `outputs` from the values `inputs`, with the weights that it needs.

    Either list defaults to the model's own. `inputs`, if given, must be all that the part needs.
    """
    g = Graph(require_model(model).program)
    program = g.program
    if outputs is not None:
        ends = _values(program, outputs, "outputs")
        if not ends:
            raise GraphrtError("`outputs` is empty. Name at least one value, or leave it out to keep the outputs.")
        program = replace(program, outputs=tuple(_typed(g, end) for end in ends))
    starts = None if inputs is None else _values(g.program, inputs, "inputs")
    program = prune(program) if starts is None else _starting_at(g, program, starts)
    if not set(CLASS_METADATA).isdisjoint(model.metadata) and not _has_the_classes(g, program):
        program = without(program, CLASS_METADATA)
    if program.inputs != tuple(item for item in model.program.inputs if item in program.inputs):
        program = without(program, INPUT_METADATA)
    if not {item.name for item in model.program.outputs} <= {item.name for item in program.outputs}:
        program = without(program, [TASK])
    return derived(model, program, model.params)


def _values(program: Program, names: Any, what: str) -> list[Output]:
    known, names = named_values(program), dict.fromkeys(names_in(names, what))
    for name in names:
        if name not in known:
            results = [result for op in program.ops if op.origin == name for result in op.outputs if result]
            hint = f"That is a node, whose result is {results[-1]!r}." if results else nearest(name, known)
            raise GraphrtError(f"The model has no value named {name!r} to cut at. {hint}")
    return [known[name] for name in names]


def _typed(g: Graph, value: Output) -> Output:
    return value if value.type.dtype else value._replace(type=_type_of(g, value.value))


def _type_of(g: Graph, name: str) -> TensorType:
    """A dim keeps its name only if that is an input's: equal names are a promise of equal sizes."""
    type_ = g.type(name)
    if type_.shape is None:
        return type_
    named = {dim for item in g.program.inputs for dim in item.type.shape or ()}
    return replace(type_, shape=tuple(dim if isinstance(dim, int) or dim in named else None for dim in type_.shape))


def _starting_at(g: Graph, program: Program, starts: list[Output]) -> Program:
    names = {start.value: start.name for start in starts}
    if len(names) < len(starts):
        first = next(start for start in starts if names[start.value] != start.name)
        raise GraphrtError(f"{first.name!r} and {names[first.value]!r} are the same value. List only one as an input.")
    ops = []
    for op in program.ops:
        results = tuple("" if name in names else name for name in op.outputs)
        ops.append(op.rewired(tuple(names.get(name, name) for name in op.inputs), results))
    old = dict(program.inputs)
    new = tuple(Input(name, old.get(value) or _type_of(g, value)) for value, name in names.items())
    part = replace(
        program,
        inputs=tuple(item for item in program.inputs if item.name not in names),
        params=tuple(param for param in program.params if param.name not in names),
        ops=tuple(ops),
        outputs=tuple(output._replace(value=names.get(output.value, output.value)) for output in program.outputs),
        overrides=tuple(item for item in program.overrides if item.name not in names),
    )
    part = prune(part)
    if part.inputs:
        raise GraphrtError(_without_source(part, list(names.values())))
    return replace(part, inputs=new)


def _without_source(part: Program, starts: list[str]) -> str:
    """Name the inputs that the part still needs, and the values through which they reach it."""
    inside, crossing = set(starts), []
    outside = {item.name for item in part.inputs}
    for op in part.ops:
        if not inside.isdisjoint(op.inputs):
            crossing += [name for name in op.inputs if name in outside]
            inside.update(filter(None, op.outputs))
        elif not outside.isdisjoint(op.inputs):
            outside.update(filter(None, op.outputs))
    needed = [item.name for item in part.inputs]
    crossing = list(dict.fromkeys(crossing + [output.value for output in part.outputs if output.value in outside]))
    listed = ", ".join(map(repr, crossing[:4])) + f" and {len(crossing) - 4} more" * (len(crossing) > 4)
    return (
        f"The cut leaves {listed} without a source: the inputs {starts} do not give that, and it comes from "
        f"the model's input {' and '.join(map(repr, needed))}. Add the one or the other to the inputs."
    )


def _has_the_classes(g: Graph, part: Program) -> bool:
    """Whether an output of the part is still about the classes of the whole."""
    heads = [head for head in find_heads(g).values() if isinstance(head, Head)]
    about_classes = {name for head in heads for name in head.values} | set(g.end.inputs)
    return any(name in about_classes for output in part.outputs for name in output[:2])
