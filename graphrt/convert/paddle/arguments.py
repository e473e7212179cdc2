"""Call a lowering: match a node's operands and attributes to its parameters, and refuse what it does not honour."""

import inspect
import re
import reprlib
from collections.abc import Sequence
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

import numpy as np

from graphrt.convert.paddle.builder import Binding, BlockBuilder, Var
from graphrt.convert.paddle.graph import Node
from graphrt.convert.paddle.proto import DTYPE_CODES
from graphrt.convert.paddle.registry import DType, Ints, Lowering, Vars
from graphrt.errors import GraphrtError
from graphrt.ir import DTYPES, TensorType

# Attributes that never change what inference computes. They pick a device or a library, describe the variables, steer
# training, or are notes from quantisation tools.
_HINTS = re.compile(
    r"""place | place_type | dst_place_type | force_cpu | use_(cudnn|mkldnn|onednn|gpudnn|xpu|addto|quantizer)
    | (mkldnn|onednn)_data_type | workspace_size_MB | exhaustive_search | search_times | im2col_step | @.*
    | name | struct_name | stop_gradient | persistable | trainable | is_(parameter|distributed|sparse) | need_clip
    | origin_id | op_.* | [xy]_data_format | in_dtype | infer_flags | inplace | with_quant_attr | sparse
    | is_test | momentum | moving_rate | seed | fix_seed | remote_prefetch | entry | table_class | chunk_id
    | [Ss]cale_(in|in_eltwise|out|weights|x|y) | .*_threshold | .*_scale | skip_quant | quantization_type
    | (weight|activation)_(bits|quantize_type) | bit_length | support_int8 | enable_int8 | grad_inplace
    | first_n | message | summarize | print_.* | is_forward""",
    re.VERBOSE,
)
_ATTRIBUTE_TYPES: dict[Any, Any] = {
    int: int,
    float: int | float,
    str: str,
    NoneType: NoneType,
    Any: int | float | complex,
}


def call(scope: BlockBuilder, node: Node, lowering: Lowering) -> dict[str, Binding]:
    """Lower `node`, and return the value of each variable that it assigns."""
    inputs = dict(node.inputs)
    attrs = {lowering.renames.get(name, name): value for name, value in node.attrs.items()}
    slots = lowering.outputs if scope.is_legacy else tuple(node.outputs)
    first = node.outputs.get(slots[0], ()) if slots else ()
    scope.result = node.types.get(first[0], TensorType()) if first else TensorType()
    scope.result_count = len(first) if scope.is_legacy else node.counts.get("0", 1)
    sources = lowering.sources if scope.is_legacy else tuple((str(index),) for index in range(len(lowering.operands)))
    sources += ((),) * (len(lowering.operands) - len(sources))
    operands = []
    for parameter, choices in zip(lowering.operands, sources, strict=True):
        # Some operands of the newest PIR are attributes of the same name in older versions.
        choices = choices if scope.is_legacy else (*choices, parameter.name)
        given = [read_all(scope, node, inputs.pop(name)) for name in choices if inputs.get(name)]
        data = [attrs.pop(name) for name in choices if name in attrs]
        operands.append(_operand(scope, parameter, given, [item for item in data if item != ""]))
    for slot, names in inputs.items():
        if names:
            raise GraphrtError(f"Its input {slot!r} is not supported.")
    results = lowering.function(scope, *operands, **_attributes(lowering, attrs))
    inherited = _counts_among(scope, operands)
    bindings: dict[str, Binding] = {}
    for slot, result in zip(slots, results if isinstance(results, tuple) else (results,), strict=False):
        names = node.outputs.get(slot, ())
        if result is None or not names:
            continue
        if inherited:
            for value in result if isinstance(result, list) else [result]:
                scope.counts.setdefault(value, inherited)
        if scope.is_legacy and isinstance(result, list):
            bindings.update(zip(names, result, strict=True))
        else:
            bindings[names[0]] = tuple(result) if isinstance(result, list) else result
    return bindings


def _counts_among(scope: BlockBuilder, operands: list[Any]) -> Var | None:
    """As in Paddle, a result's rows belong to the same images as those of its first operand that has any."""
    values = (value for item in operands for value in (item if isinstance(item, list) else [item]))
    return next((scope.counts[value] for value in values if value in scope.counts), None)


def read_all(scope: BlockBuilder, node: Node, names: tuple[str, ...]) -> list[Var]:
    bindings = [scope.read(name, node) for name in names]
    return [value for binding in bindings for value in ((binding,) if isinstance(binding, str) else binding)]


def _operand(scope: BlockBuilder, parameter: inspect.Parameter, given: list[list[Var]], data: list[Any]) -> Any:
    kinds = (parameter.annotation, *get_args(parameter.annotation))
    if not given and not data:
        if parameter.default is not parameter.empty:
            return parameter.default
        if type(None) not in kinds:
            raise GraphrtError(f"It lacks its input {parameter.name!r}.")
        return None
    if Vars in kinds:
        return given[0]
    if Ints in kinds:
        if not given and not _fits(data[0], Sequence[int] | int):
            raise GraphrtError(f"Its attribute {parameter.name}={reprlib.repr(data[0])} has the wrong type.")
        return scope.vector(*given[0]) if given else scope.vector(data[0])
    if not given:
        return scope.constant(np.array(_number(data[0]) if isinstance(data[0], str) else data[0]))
    if len(given[0]) != 1:
        raise GraphrtError(f"Its input {parameter.name!r} holds {len(given[0])} tensors instead of one.")
    return given[0][0]


def _number(text: str) -> int | float:
    """A number that Paddle wrote as text, so that an int64 stays exact."""
    return int(text) if re.fullmatch(r"-?\d{1,19}", text) else float({"True": 1, "False": 0}.get(text, text))


def _attributes(lowering: Lowering, attrs: dict[str, Any]) -> dict[str, Any]:
    chosen = {}
    for name, value in attrs.items():
        parameter = lowering.attributes.get(name)
        if parameter is not None:
            chosen[parameter.name] = _attribute(name, value, parameter.annotation)
        elif value and not _HINTS.fullmatch(name):  # Paddle adds features behind attributes that default to off.
            raise GraphrtError(f"Its attribute {name}={value!r} is not supported.")
    for name, parameter in lowering.attributes.items():
        if parameter.default is parameter.empty and name not in chosen:
            raise GraphrtError(f"It lacks the attribute {name!r}.")
    return chosen


def _attribute(name: str, value: Any, annotation: Any) -> Any:
    if annotation is bool:
        return bool(value)
    if annotation == DType:
        if value in (-1, "Undefined(ALL_DTYPE)"):
            return None
        if DTYPE_CODES.get(value, value) not in DTYPES or value == "string":
            raise GraphrtError(f"Its attribute {name}={value!r} is not a supported dtype.")
        return DTYPE_CODES.get(value, value)
    if get_origin(annotation) is Literal and value not in get_args(annotation):
        raise GraphrtError(f"Its attribute {name}={value!r} is not supported. It takes one of {get_args(annotation)}.")
    if not _fits(value, annotation):
        raise GraphrtError(f"Its attribute {name}={reprlib.repr(value)} has the wrong type.")
    return value


def _fits(value: Any, annotation: Any) -> bool:
    if get_origin(annotation) is Sequence:
        return isinstance(value, list) and all(_fits(item, *get_args(annotation)) for item in value)
    if get_origin(annotation) is UnionType:
        return any(_fits(value, option) for option in get_args(annotation))
    return isinstance(value, _ATTRIBUTE_TYPES.get(annotation, object))
