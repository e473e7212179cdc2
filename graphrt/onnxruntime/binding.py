"""OrtValue and IO binding. A value is a NumPy array in host memory, whichever device it is said to be on."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphrt.ir import DTYPES, dtype_name
from graphrt.onnxruntime import exceptions
from graphrt.onnxruntime.description import element_name
from graphrt.onnxruntime.exceptions import BadCall
from graphrt.onnxruntime.providers import get_device


class OrtValue:
    """A tensor, a sequence (a list of arrays), or an empty optional (None)."""

    def __init__(self, value: Any, device_type: str = "cpu") -> None:
        self._value, self._device_type = value, _checked_device(device_type)

    @classmethod
    def ortvalue_from_numpy(cls, array: np.ndarray, /, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        """On the CPU, it shares the memory of a contiguous `array`."""
        return cls(np.array(array, order="C", copy=None if device_type == "cpu" else True), device_type)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, /, onnx_element_type: int) -> OrtValue:
        return cls(data.view(_dtype_of(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls(np.zeros(shape, _dtype_of(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls(np.from_dlpack(data))

    def numpy(self) -> np.ndarray:
        if not self.is_tensor():
            raise BadCall("This OrtValue holds no tensor. Use `run`, which gives sequences as lists.")
        return self._value

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        if self.is_tensor_sequence():
            return f"seq({OrtValue(self._value[0]).data_type() if self._value else 'tensor(undefined)'})"
        return f"tensor({element_name(dtype_name(self.numpy().dtype))})"

    def element_type(self) -> int:
        from graphrt.convert.onnx.types import code_of

        return code_of(dtype_name(self.numpy().dtype))

    def device_name(self) -> str:
        return self._device_type

    def data_ptr(self) -> int:
        _require_host(self._device_type)
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def update_inplace(self, data: np.ndarray | OrtValue) -> None:
        new, own = np.asarray(data), self.numpy()
        if new.dtype != own.dtype or new.size != own.size:
            raise BadCall(f"The OrtValue holds {_described(own)}, so it cannot take {_described(new)}.")
        own[...] = new.reshape(own.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.numpy().__dlpack_device__()


class IOBinding:
    """Inputs are read when the session runs. An output is copied into its buffer, or into the last run's result."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, OrtValue] = {}
        self._buffered: set[str] = set()

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(arr_on_cpu))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self.bind_ortvalue_input(name, _at_address(buffer_ptr, device_type, element_type, shape))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        if name not in self._session._types:
            raise BadCall(f"The model has no input {name!r} to bind. It has: {list(self._session._types)}.")
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self._outputs[name] = OrtValue(None, device_type)
            self._buffered.discard(name)
        elif element_type is None or shape is None:
            raise exceptions.BadValue(f"Output {name!r} has a buffer, so it needs `element_type` and `shape` too.")
        else:
            self.bind_ortvalue_output(name, _at_address(buffer_ptr, device_type, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue
        self._buffered.add(name)

    def get_outputs(self) -> list[OrtValue]:
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [_copied(value._value) for value in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._buffered.clear()

    def synchronize_inputs(self) -> None:
        """Host memory needs no waiting for."""

    synchronize_outputs = synchronize_inputs

    def _deliver(self, results: Sequence[Any]) -> None:
        for (name, bound), result in zip(list(self._outputs.items()), results, strict=True):
            buffer = bound._value
            if bound.is_tensor() and _described(buffer) == _described(result):
                buffer[...] = result
            elif name in self._buffered:
                raise BadCall(f"Output {name!r} is {_described(result)}, but its buffer is {_described(buffer)}.")
            else:
                self._outputs[name] = OrtValue(result, bound._device_type)


def _at_address(address: int, device_type: str, element_type: Any, shape: Sequence[int]) -> OrtValue:
    """The caller's own memory, which it must keep alive."""
    _require_host(device_type)
    dtype = _dtype_of(element_type)
    size = math.prod(shape) * dtype.itemsize
    if size and not address:
        raise BadCall(f"A buffer of shape {list(shape)} cannot be at the address 0.")
    memory: Any = (ctypes.c_char * size).from_address(address) if size else bytearray()
    return OrtValue(np.frombuffer(memory, dtype).reshape(shape))


def _dtype_of(element_type: Any) -> np.dtype:
    """From a NumPy type, or from ONNX's code."""
    if not isinstance(element_type, int):
        return np.dtype(element_type)
    from graphrt.convert.onnx.types import dtype_of

    return DTYPES[dtype_of(element_type)]


def _checked_device(device_type: str) -> str:
    if device_type != "cpu" and (device_type != "cuda" or get_device() != "GPU"):
        raise BadCall(f"There is no {device_type!r} device. Use 'cpu', or 'cuda' where JAX has a GPU.")
    return device_type


def _require_host(device_type: str) -> None:
    if device_type != "cpu":
        raise exceptions.NotImplemented(f"An address on {device_type!r} is not supported. Bind arrays or OrtValues.")


def _copied(value: Any) -> Any:
    return [_copied(item) for item in value] if isinstance(value, list) else value if value is None else value.copy()


def _described(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else "no tensor"
