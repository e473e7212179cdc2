"""What padding the inputs does to a program: which axes of its results grow with it, and whether it spoils a scale."""

from collections.abc import Collection, Mapping, Sequence

from graphrt.ir import Program, TensorType
from graphrt.ir.inference import infer
from graphrt.ir.schema import READ, operands_in
from graphrt.ir.sizes import Symbol
from graphrt.runtime.devices import Device
from graphrt.runtime.exact import exact
from graphrt.runtime.introspect import describe

Place = tuple[str, int]
"""A value's name, and one of its axes."""
Shapes = Mapping[str, tuple[int, ...]]


def followers(program: Program) -> dict[Place, frozenset[Place]]:
    """The outputs' axes whose size is surely a constant (no places), or the broadcast of these axes of the inputs."""
    facts = infer(program).facts
    places = {size: (name, axis) for name, _ in program.inputs for axis, size in enumerate(facts[name].shape or ())}
    found = {}
    for name, value, _ in program.outputs:
        for axis, size in enumerate(facts[value].shape or ()):
            sources = size.covers or {size} if type(size) is Symbol else set()
            if size is not None and sources <= places.keys():
                found[name, axis] = frozenset(places[source] for source in sources)
    return found


def unpadded_sizes(program: Program, shapes: Shapes, asked: Sequence[Place], device: Device) -> dict[Place, int | str]:
    """The size of each axis in `asked` for inputs of these shapes, or else its declared name, if either is known.

    Only what inference leaves open and has no name, as after a user's op, is found by tracing.
    """
    inferred = infer(program.with_shapes(shapes)).types
    values = {output.name: output.value for output in program.outputs}
    declared = {output.name: output.type for output in program.outputs}
    sizes: dict[Place, int | str] = {}
    traced = None
    for name, axis in asked:
        if not isinstance(size := _dim(inferred[values[name]], axis), int):
            size = _dim(declared[name], axis)
            if not (isinstance(size, str) and any(size in (item.type.shape or ()) for item in program.inputs)):
                traced = traced or exact(describe)(program, shapes, device)
                size = _dim(traced.types.get(values[name], TensorType()), axis)
        if size is not None:
            sizes[name, axis] = size
    return sizes


def _dim(type_: TensorType, axis: int) -> int | str | None:
    return type_.shape[axis] if axis < len(type_.shape or ()) and type_.shape else None


def quantises_by_range(program: Program, padded: Collection[str]) -> bool:
    """Whether a value that depends on these inputs is quantised by its own range, to which padding would add."""
    data = set(padded)
    ranges: set[str] = set()  # Computed from the extremes of data, and from no other data.
    scaled: set[str] = set()  # Data over such a range.
    for op in program.ops:
        if not (read := data.intersection(operands_in(op, *READ))):
            continue
        if (
            op.kind == "dynamic_quantize"
            or op.attrs.get("quantized")
            or (op.kind == "quantize" and read & ranges)
            or (op.kind == "round" and read & scaled)
            or any(quantises_by_range(inner, [item.name for item in inner.inputs]) for inner in op.subprograms)
        ):
            return True
        results = set(filter(None, op.outputs))
        data |= results
        if op.kind in ("reduce_max", "reduce_min") or read <= ranges:
            ranges |= results
        elif (op.kind in ("mul", "div") and read & ranges) or (op.kind in ("add", "mul", "clip") and read & scaled):
            scaled |= results
    return False
