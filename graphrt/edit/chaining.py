"""Join two models, so that the first feeds the second."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from graphrt.edit.graph import derived
from graphrt.edit.names import CLASS_METADATA, dim_names, named_values, nearest, unused_name, without
from graphrt.errors import GraphrtError
from graphrt.ir import Dim, Output, Program, TensorType
from graphrt.ir.inference import infer_types
from graphrt.ir.metadata import INPUT_METADATA, TASK
from graphrt.model import Model
from graphrt.passes.prune import prune


def chain(first: Model | Program, second: Model | Program, wiring: Mapping[str, str] | None = None) -> Model:
    """A model that runs `first`, and then `second` on its results. It has the outputs of `second`.

    `wiring` maps inputs of `second` to outputs, or other values, of `first`. By default those of the same name are
    joined, or else the only pair. An input of `second` that is left over is an input of the result, and one with the
    name of an input of `first` is that same input. Either part may be a `Program` without parameters.
    """
    models = [_as_model(first, "first"), _as_model(second, "second")]
    front, back = (model.program for model in models)
    wires = _wires(front, back, wiring)
    sizes = _meet(front, back, wires)
    front_names, back_names = _names(front, back, wires)
    params = {front_names[name]: array for name, array in models[0].params.items()}
    params |= {back_names[name]: array for name, array in models[1].params.items()}
    if any(param.trainable for param in back.params):  # The classes are those of the new head.
        front = without(front, CLASS_METADATA)
    front, back = without(front, [TASK]), without(back, INPUT_METADATA)
    own = [item for item in back.inputs if item.name not in wires]
    front, back = _renamed(front, front_names), _renamed(back, back_names)
    inputs = front.inputs + tuple(item._replace(type=_resized(item.type, sizes)) for item in own)
    about = dict(back.about) | dict(front.about)
    if opsets := [item for part in (front, back) for item in dict(part.about).get("onnx_opsets", "").split()]:
        about["onnx_opsets"] = " ".join(dict.fromkeys(opsets))  # The writer may use the domains of either source.
    whole = Program(
        inputs,
        front.params + back.params,
        front.ops + back.ops,
        tuple(output._replace(type=_resized(output.type, sizes)) for output in _outputs(front, back)),
        front.overrides + back.overrides,
        metadata=tuple((dict(front.metadata) | dict(back.metadata)).items()),
        about=tuple(about.items()),
    )
    return derived(models[not isinstance(first, Model)], replace(prune(whole), inputs=inputs), params)


def _as_model(part: Any, what: str) -> Model:
    if isinstance(part, Model):
        return part
    if not isinstance(part, Program):
        raise GraphrtError(
            f"`{what}` must be a Model or a Program, but is a {type(part).__name__}. "
            "Use graphrt.load, or `Builder.build()`."
        )
    if part.params:
        raise GraphrtError(
            f"`{what}` is a program with parameters, such as {part.params[0].name!r}, but without their values. "
            "Give graphrt.Model(program, params)."
        )
    return Model(part)


def _wires(front: Program, back: Program, wiring: Any) -> dict[str, Output]:
    """The value of `front` that each input of `back` gets, but for those that the caller will give."""
    values, wanted = named_values(front), [item.name for item in back.inputs]
    outputs = [output.name for output in front.outputs]
    shared = {name: name for name in wanted if name in dict(front.inputs)}
    if wiring is None:
        wiring = {name: name for name in wanted if name in outputs}
        open_ = wanted if len(wanted) == 1 else [name for name in wanted if name not in shared]
        if not wiring and len(open_) == len(outputs) == 1:
            wiring = {open_[0]: outputs[0]}
    if not isinstance(wiring, Mapping):
        raise GraphrtError(f"`wiring` must be {{second's input: first's output}}, but is {wiring!r}.")
    if not wiring:
        raise GraphrtError(
            f"Nothing joins the two models: the first gives {outputs}, and the second takes {wanted}. "
            "Say which goes where, with wiring={second's input: first's output}."
        )
    for name, source in wiring.items():
        if name not in wanted:
            swapped = " The keys of `wiring` are the second's inputs." * (source in wanted)
            raise GraphrtError(f"The second model has no input named {name!r}. {nearest(name, wanted)}{swapped}")
        if not isinstance(source, str) or source not in values:
            raise GraphrtError(
                f"The first model has no output or value named {source!r}. {nearest(source, values)} "
                f"Its outputs are {outputs}."
            )
    own = {name: Output(name, name) for name in shared}
    return own | {name: values[source] for name, source in wiring.items()}


def _meet(front: Program, back: Program, wires: Mapping[str, Output]) -> dict[Dim, Dim]:
    """Check the types at each joint. Returns what the names of the second's dims stand for now."""
    types = infer_types(front)
    sizes: dict[Dim, Dim] = {}
    taken = {dim for item in front.inputs for dim in item.type.shape or () if isinstance(dim, str)}
    for name, wanted in back.inputs:
        if name not in wires:
            continue
        given = types.get(wires[name].value, TensorType())
        if not _fits(given, wanted):
            fitting = [out.name for out in front.outputs if _fits(types.get(out.value, TensorType()), wanted)]
            advice = (
                f"Of the first's outputs, {fitting} would fit." if fitting else "Chain a cast or a reshape between."
            )
            raise GraphrtError(
                f"The types do not meet: {wires[name].name!r} of the first model is {given}, "
                f"but input {name!r} of the second takes {wanted}. {advice}"
            )
        for mine, theirs in zip(wanted.shape or (), given.shape or (), strict=False):
            if isinstance(mine, str) and (isinstance(theirs, int) or theirs in taken):
                sizes.setdefault(mine, theirs)
    dims = dim_names(back)
    unrelated: dict[Dim, Dim] = {dim: unused_name(dim, taken | dims) for dim in dims & taken}
    return unrelated | sizes


def _fits(given: TensorType, wanted: TensorType) -> bool:
    if given.dtype and wanted.dtype and (given.dtype != wanted.dtype or given.sequence != wanted.sequence):
        return False
    if given.shape is None or wanted.shape is None:
        return True
    pairs = zip(given.shape, wanted.shape, strict=False)
    differ = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
    return len(given.shape) == len(wanted.shape) and not differ


def _resized(type_: TensorType, sizes: Mapping[Dim, Dim]) -> TensorType:
    return type_ if type_.shape is None else replace(type_, shape=tuple(sizes.get(dim, dim) for dim in type_.shape))


def _names(front: Program, back: Program, wires: Mapping[str, Output]) -> tuple[dict[str, str], dict[str, str]]:
    """The new name of each value of either part. In a clash, a name that users see wins, and then the first part's."""
    parts = (front, back)
    values = [[*part.arguments, *(name for op in part.ops for name in op.outputs if name)] for part in parts]
    reserved = {*values[0], *values[1], *(output.name for output in back.outputs)}
    owners = {output.name: (1, output.value) for output in back.outputs}
    owners |= {item.name: (side, item.name) for side, part in enumerate(parts) for item in part.inputs
               if not side or item.name not in wires}  # fmt: skip
    for group in ([[param.name for param in part.params] for part in parts], values):
        for side, listed in enumerate(group):
            owners |= {name: (side, name) for name in listed if name not in owners and not (side and name in wires)}
    names: tuple[dict[str, str], dict[str, str]] = ({}, {})
    for side, listed in enumerate(values):
        for name in listed:
            if side and name in wires:
                names[1][name] = names[0][wires[name].value]
            else:
                names[side][name] = name if owners[name] == (side, name) else unused_name(name, reserved)
                reserved.add(names[side][name])
    return names


def _outputs(front: Program, back: Program) -> list[Output]:
    """Those of the renamed `back`. One that has the name of an input of `front`, and is not that input, gives way."""
    inputs, taken = dict(front.inputs), {*named_values(front), *named_values(back)}
    outputs = []
    for output in back.outputs:
        if output.name in inputs and output.value != output.name:
            output = output._replace(name=unused_name(output.name, taken - {output.value}))
            taken.add(output.name)
        outputs.append(output)
    return outputs


def _renamed(program: Program, names: Mapping[str, str]) -> Program:
    def each(listed: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name and names[name] for name in listed)

    return replace(
        program,
        params=tuple(param._replace(name=names[param.name]) for param in program.params),
        ops=tuple(op.rewired(each(op.inputs), each(op.outputs)) for op in program.ops),
        outputs=tuple(output._replace(value=names[output.value]) for output in program.outputs),
        overrides=tuple(item._replace(name=names[item.name]) for item in program.overrides),
    )
