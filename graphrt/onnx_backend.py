"""graphrt behind ONNX's standard backend interface, as in `onnx.backend.test.BackendTest(graphrt.onnx_backend)`."""

from collections.abc import Mapping
from typing import Any

import onnx
from onnx.backend import base

import graphrt


class PreparedModel(base.BackendRep):
    def __init__(self, model: "graphrt.Model") -> None:
        self.model = model

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a mapping by name, or a list in the graph's order. The outputs are in the graph's order."""
        if not isinstance(inputs, Mapping):
            names = [item.name for item in self.model.program.inputs]
            if len(inputs := list(inputs) if isinstance(inputs, list | tuple) else [inputs]) != len(names):
                raise graphrt.GraphrtError(f"The model has the inputs {names}, but got {len(inputs)} values.")
            inputs = dict(zip(names, inputs, strict=True))
        return tuple(self.model.run(inputs, **kwargs).values())


def _device(name: str) -> str:
    return name.lower().replace("cuda", "gpu")


def prepare(model: onnx.ModelProto, device: str = "CPU", executor: str = "auto", **kwargs: Any) -> PreparedModel:
    """The test runner passes its tolerances as `kwargs`, which mean nothing here."""
    return PreparedModel(graphrt.load(model, device=_device(device), executor=executor))


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", executor: str = "auto", **kwargs: Any
) -> tuple[Any, ...]:
    return prepare(model, device, executor).run(inputs, **kwargs)


def supports_device(device: str) -> bool:
    from graphrt.runtime.devices import resolve

    try:
        resolve(_device(device))
    except graphrt.GraphrtError:
        return False
    return True
