"""Give each value and node its name, and make the graph a message."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import onnx

from graphrt.convert.onnx.writer.protos import attribute_proto, type_proto
from graphrt.convert.onnx.writer.values import Body, Node, Value

_MOST_SHARED = 1024  # Elements. Equal constants up to this size are stored once.


class Names:
    """Hands out each name once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            name = f"{wanted}_{next(self._counts[wanted])}"
        self._taken.add(name)
        return name


class Serialiser:
    """`fixed` has the names of the inputs, outputs and weights. All stored tensors go to the main graph."""

    def __init__(self, fixed: dict[Value, str]) -> None:
        self.arrays: dict[str, np.ndarray] = {}  # The initializers.
        self._names, self._value_names, self._node_names = dict(fixed), Names(fixed.values()), Names()
        self._constants: dict[tuple[str, tuple[int, ...], bytes], str] = {}

    def graph(self, body: Body, name: str) -> onnx.GraphProto:
        inputs, nodes = self._declared(body.inputs), [self._node(node) for node in body.nodes]
        return onnx.GraphProto(name=name, input=inputs, node=nodes, output=self._declared(body.outputs))

    def _declared(self, values: Iterable[Value]) -> list[onnx.ValueInfoProto]:
        return [onnx.ValueInfoProto(name=self._name(x, "value"), type=type_proto(x.type)) for x in values]

    def _node(self, node: Node) -> onnx.NodeProto:
        name = self._node_names.claim(_printable(node.origin) or node.op_type)
        attrs = {key: self.graph(x, f"{name}_{key}") if isinstance(x, Body) else x for key, x in node.attrs.items()}
        return onnx.NodeProto(
            name=name,
            op_type=node.op_type,
            domain=node.domain or None,
            input=[self._name(x, "const") if x else "" for x in node.inputs],
            output=[self._name(y, f"{name}_output") for y in node.outputs],
            attribute=[attribute_proto(key, value) for key, value in attrs.items()],
        )

    def _name(self, value: Value, fallback: str) -> str:
        data = value.data
        if value not in self._names:
            wanted = "" if value.name.startswith("%") else _printable(value.name)
            if data is None or wanted or data.size > _MOST_SHARED:
                self._names[value] = self._value_names.claim(wanted or fallback)
            else:
                key = value.dtype, data.shape, data.tobytes()
                self._constants[key] = self._names[value] = self._constants.get(key) or self._value_names.claim("const")
        if data is not None or value.weights is not None:
            self.arrays.setdefault(self._names[value], np.asarray(value.weights) if data is None else data)
        return self._names[value]


def _printable(name: str) -> str:
    return name if name.isprintable() else "".join(filter(str.isprintable, name))
