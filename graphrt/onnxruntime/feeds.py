"""Take inputs by onnxruntime's rules, which differ from `Model`'s: an array is never converted, and a list always."""

from typing import Any

import numpy as np

from graphrt.ir import DTYPES, TensorType
from graphrt.ir.strings import strings
from graphrt.onnxruntime.binding import OrtValue
from graphrt.onnxruntime.description import element_name
from graphrt.onnxruntime.exceptions import BadCall, InvalidArgument


def accepted(name: str, value: Any, type_: TensorType) -> Any:
    if isinstance(value, OrtValue):
        value = value._value
    if value is None or type_.keys:
        return value
    if type_.sequence and isinstance(value, list):
        return [_tensor(name, item, type_) for item in value]
    return _tensor(name, value, type_)


def _tensor(name: str, value: Any, type_: TensorType) -> np.ndarray:
    if isinstance(value, list):
        try:
            value = np.array(value, DTYPES[type_.dtype] if type_.dtype else None)
        except (ValueError, TypeError, OverflowError) as error:
            raise BadCall(f"Input {name!r} must be {type_}, and its list is not: {error}") from error
    if not isinstance(value, np.ndarray):
        raise BadCall(f"Input {name!r} must be a NumPy array or a list, but is {type(value)}. Use np.asarray on it.")
    found = "string" if value.dtype.kind in "OSU" else value.dtype.name
    if type_.dtype and found != type_.dtype:
        raise InvalidArgument(
            f"Unexpected input data type. Actual: (tensor({element_name(found)})) , "
            f"expected: (tensor({element_name(type_.dtype)})). For input {name!r}, pass x.astype({type_.dtype!r})."
        )
    if value.dtype.kind == "O":  # Any object counts as its text, such as the NaN in a column of a data frame.
        return strings(list(map(str, value.flat)), value.shape)
    return value
