"""Read what `paddle.save` writes (`.pdparams`): a pickle, in which nothing is allowed to run."""

import math
import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.formats.buffers import frozen_copy
from graphrt.formats.reading import PathLike, kind_of, read_head, reading, wrong_kind
from graphrt.ir import DTYPES

MAX_ENTRIES = 1_000_000
_PIECES = "UnpackBigParamInfor@@"


def read_state_dict(path: PathLike) -> dict[str, np.ndarray]:
    """The tensors of a state dict, by key. The keys of nested dicts and lists are joined with dots."""
    if kind_of(head := read_head(path)) != "pickle":
        raise wrong_kind(path, head, "a Paddle state dict")
    try:
        with reading(path) as file:
            root = _Unpickler(file, encoding="latin1").load()
        if not isinstance(root, dict):
            raise GraphrtError("It does not hold a dict. Save the model's `state_dict()`.")
        arrays: dict[str, np.ndarray] = {}
        for key, tensor in _tensors(root):
            if key in arrays:
                raise GraphrtError(f"Two of its tensors have the key {key!r}.")
            arrays[key] = tensor.take(key)
        for key, info in root.get(_PIECES, {}).items():  # Pickle protocols 2 and 3 cannot hold 4 GiB in one piece.
            arrays[key] = np.concatenate([arrays.pop(piece) for piece in info["slices"]]).reshape(info["OriginShape"])
        if not arrays:
            raise GraphrtError("It holds no tensors.")
    except GraphrtError as error:
        raise GraphrtError(f"Cannot read the state dict {path}. {error}") from error
    except Exception as error:  # The pickle module documents no narrower set.
        raise GraphrtError(
            f"{path} is cut short, damaged, or not a Paddle state dict ({type(error).__name__}: {error})."
        ) from error
    return arrays


class _DType:
    """Stands in for `numpy.dtype`, whose real constructor also builds dtypes that hold pointers."""

    def __init__(self, code: str, *_: Any) -> None:
        self.code, self.order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]


class _Tensor:
    """Stands in for `numpy.ndarray`, and for the function that rebuilds one."""

    array: np.ndarray | None = None

    def __init__(self, *_: Any) -> None:
        self.state: tuple[Any, ...] = ()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state

    def take(self, key: str) -> np.ndarray:
        """The array. The pickle's own bytes are released, so that the data is not held twice."""
        if self.array is None:
            (_, shape, stored, is_fortran, data), self.state = self.state, ()
            dtype = np.dtype(f"{stored.order}{stored.code}")
            if dtype.name not in DTYPES:
                raise GraphrtError(f"The tensor {key!r} has the dtype {dtype.name}, which is not supported.")
            data = data.encode("latin1") if isinstance(data, str) else data  # Written by Python 2.
            if len(data) != math.prod(shape) * dtype.itemsize:
                raise GraphrtError(f"The tensor {key!r} has {len(data):,} bytes, which does not fit {list(shape)}.")
            array = frozen_copy(np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C"))
            self.array = array.view(DTYPES["bfloat16"]) if array.dtype == np.uint16 else array
        return self.array


def _bare_tensor(expression: str, names: dict[str, Any]) -> _Tensor:
    """Stands in for `eval`: Paddle pickles a DenseTensor as `eval("data", {"data": array})`."""
    if expression != "data" or not isinstance(names["data"], _Tensor):
        raise GraphrtError("It asks to run code through builtins.eval, which a state dict never needs.")
    return names["data"]


def _pair(items: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*items,) if isinstance(items, tuple | list) else ()


_GLOBALS: dict[str, Callable[..., Any]] = {
    "numpy.ndarray": _Tensor,
    "numpy.dtype": _DType,
    "numpy.core.multiarray._reconstruct": _Tensor,
    "numpy._core.multiarray._reconstruct": _Tensor,
    "numpy.core.multiarray.scalar": lambda dtype, data: None,  # A metric or a step count, which is not a tensor.
    "numpy._core.multiarray.scalar": lambda dtype, data: None,
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),  # Bytes, in protocol 2.
    "builtins.bytes": lambda: b"",
    "builtins.tuple": _pair,
    "builtins.eval": _bare_tensor,
}


class _Unpickler(pickle._Unpickler):  # The C one sizes its memo by an index from the file, which can take gigabytes.
    def find_class(self, module: str, name: str) -> Any:
        found = _GLOBALS.get(f"{module.replace('__builtin__', 'builtins')}.{name}")
        if found is None:
            raise GraphrtError(
                f"It refers to {module}.{name}, and only arrays are read, because a pickle can run code. "
                "Save the model's `state_dict()` alone."
            )
        return lambda *args: found(*args)  # A new function, so that the pickle cannot set attributes on ours.


def _tensors(root: dict[Any, Any]) -> Iterator[tuple[str, _Tensor]]:
    pending: list[tuple[str, Any]] = [(str(key), value) for key, value in reversed(root.items())]
    count = 0
    while pending:
        key, value = pending.pop()
        if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str):
            value = value[1]  # (The variable's name in programs, its data).
        if isinstance(value, _Tensor):
            yield key, value
        elif isinstance(value, dict | list | tuple):
            if (count := count + len(value)) > MAX_ENTRIES or len(key) > 4096:
                raise GraphrtError(f"It contains itself, or has more than {MAX_ENTRIES:,} entries, which is the limit.")
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(f"{key}.{name}", item) for name, item in items][::-1]
