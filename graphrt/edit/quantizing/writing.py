"""Put rounded weights into a model, in forms that onnxruntime and OpenVINO run well too."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from graphrt.edit.graph import ModelGraph
from graphrt.edit.quantizing.blocks import BLOCK, Blocks
from graphrt.edit.quantizing.codes import Scaled, Steps
from graphrt.edit.quantizing.weights import Weight, behind, is_convolution
from graphrt.ir.node import Node
from graphrt.model import Model


class Integer(NamedTuple):
    """A layer that multiplies codes."""

    codes: np.ndarray  # [inputs, outputs], or a kernel.
    scales: np.ndarray  # One for each output.
    steps: Steps  # Of its input.
    factors: np.ndarray | None  # By which the input's channels are divided first.


@dataclass
class Choice:
    forms: dict[Weight, Scaled | Blocks | Integer] = field(default_factory=dict)
    biases: dict[str, np.ndarray] = field(default_factory=dict)
    steps: dict[str, Steps] = field(default_factory=dict)  # For the values between integer convolutions.
    between: Mapping[str, list[str]] = field(default_factory=dict)  # The other ops that read those, by their result.


def written(model: Model, choice: Choice) -> Model:
    g = _Rounding(model, choice)
    for name, array in choice.biases.items():
        g.overwrite(name, array, trainable=True)
    g.apply(_Rounding.rewritten)  # type: ignore[arg-type]
    return g.to_model()


class _Rounding(ModelGraph):
    def __init__(self, model: Model, choice: Choice) -> None:
        super().__init__(model)
        self.choice, self._written = choice, dict[tuple[str, str], tuple[str, ...]]()
        self._forms = {weight.name: form for weight, form in choice.forms.items()}
        self._layers = {layer.name: weight for weight in choice.forms for layer in weight.layers}
        self._rows = {weight.name for weight in choice.forms if weight.is_table and weight.summed == (1,)}
        self._kernels = {weight.name for weight in choice.forms if is_convolution(weight.uses[0])}
        self._coded = {
            weight.layers[0].activated
            for weight, form in choice.forms.items()
            if isinstance(form, Integer) and weight.layers[0].is_conv
        }

    def rewritten(self, node: Node) -> str | tuple[str, ...] | None:
        result = node.outputs[0] if node.outputs else ""
        form = self._forms[weight.name] if (weight := self._layers.get(result)) else None
        if weight and isinstance(form, Integer):
            return self._integer_layer(node, weight.name, form)
        if node.kind == "gather" and not node.attr("axis"):
            table, flipped = behind(self, node.inputs[0])
            if table in self._rows and not flipped:
                return self._lookup(table, node.inputs[1])
        operands, read = list(node.inputs), node.data_inputs()
        for place, name in enumerate(operands):
            if isinstance(self._forms.get(name), Scaled):
                operands[place] = self._restored(name)
            elif name in read and result in self.choice.between:
                operands[place] = self._rounded(name, self.choice.steps[name])
            elif name in read and name in self._coded:
                operands[place] = self._left(name, node.signature.product)
        if weight and isinstance(form, Blocks):
            return self.op("matmul", operands[0], self._blocks(weight.name, form), transpose_b=True)
        if operands != list(node.inputs):
            self.rewire(node, operands)
        return None

    def _stored(self, name: str, suffixes: str, arrays: Iterable[np.ndarray]) -> tuple[str, ...]:
        """Parameters that are named after the value `name`. Each set is stored once."""
        if (key := (name, suffixes)) not in self._written:
            stem, pairs = self.root(name) if name in self._forms else name, zip(suffixes.split(), arrays, strict=False)
            self._written[key] = tuple(
                self.store(f"{stem}_{end}", x, trainable=x.dtype == np.float16) for end, x in pairs
            )
        return self._written[key]

    def _codes(self, name: str) -> tuple[str, ...]:
        form = self._forms[name]
        assert isinstance(form, Scaled)
        if name in self._kernels:
            return self._stored(name, "quantized divisor input_divisor", (form.codes, *(1 / x for x in form.factors)))
        return self._stored(name, "quantized scale input_scale", (form.codes, *form.factors))

    def _restored(self, name: str) -> str:
        """onnxruntime folds these ops ahead, but would run DequantizeLinear in every call.

        OpenVINO takes a 1x1 kernel that is a product for a matrix, and fails on some graphs. So kernels are divided.
        """
        if (name, "") not in self._written:
            codes, *factors = self._codes(name)
            value = self.op("cast", codes, dtype="float32")
            for factor in factors:
                value = self.op("div" if name in self._kernels else "mul", value, factor)
            self._written[name, ""] = (value,)
        return self._written[name, ""][0]

    def _lookup(self, table: str, indices: str) -> str:
        """Only the rows that are looked up become floats."""
        codes, *scales = (self.op("gather", stored, indices) for stored in self._codes(table))
        rows = self.op("cast", codes, dtype="float32")
        return self.op("mul", rows, *scales) if scales else rows

    def _blocks(self, name: str, form: Blocks) -> str:
        sizes = {"rows": len(form.codes), "columns": form.columns, "bits": 4, "block_size": BLOCK}
        return self.op("dequantize_packed", *self._stored(name, "Q4 scales zero_points", form.packed()), **sizes)

    def _quantized(self, name: str, steps: Steps, factors: np.ndarray | None = None) -> tuple[str, ...]:
        """The codes of a value, with their scale and zero point."""
        if (key := (name, "codes" if factors is None else "evened")) not in self._written:
            x = name if factors is None else self.op("mul", name, *self._stored(name, "evening", [1 / factors]))
            scaling = self._stored(name, "scale zero_point" if factors is None else "step zero", steps)
            self._written[key] = self.op("quantize", x, *scaling), *scaling
        return self._written[key]

    def _rounded(self, name: str, steps: Steps, factors: np.ndarray | None = None) -> str:
        """Runtimes join the `dequantize` ops around a layer with it."""
        return self.op("dequantize", *self._quantized(name, steps, factors))

    def _left(self, name: str, for_a_layer: bool = False) -> str:
        """An integer convolution's result, for the ops that work in floats.

        onnxruntime rounds a float layer between a DequantizeLinear and a QuantizeLinear. An idle clip prevents that.
        """
        steps = self.choice.steps[name]
        if (name, "") not in self._written:
            self._written[name, ""] = (self._rounded(name, steps),)
        (value,), zero = self._written[name, ""], int(steps.zero)
        return self.op("clip", value, -zero * steps.scale, (255 - zero) * steps.scale) if for_a_layer else value

    def _integer_layer(self, node: Node, name: str, form: Integer) -> str:
        x, stored = node.inputs[0], self._stored(name, "quantized scale", (form.codes, form.scales))
        if node.kind == "matmul":
            x = self._rounded(self._left(x) if x in self._coded else x, form.steps, form.factors)
            return self.op("matmul", x, self.op("dequantize", *stored, axis=1))
        scales = form.scales * form.steps.scale  # The bias is added to the integer sums, so it has their scale.
        sums = np.rint(self.data(node.inputs[2]).astype(np.float64) / scales).astype(np.int32)
        bias = self._stored(node.inputs[2], "quantized scale", (sums, scales))
        operands = self._rounded(x, form.steps), *(self.op("dequantize", *item, axis=0) for item in (stored, bias))
        return self.op("conv", *operands, **node.attrs)
