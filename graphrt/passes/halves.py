"""On a CPU, arithmetic in float16 and bfloat16 is done in float32. Only casts, and leaving a program, round.

Elsewhere products are far faster in 16 bits. There only sums are widened, with the step before them and the arithmetic
after them, since a sum of squares overflows long before its terms do.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from graphrt.ir.dtypes import HALVES
from graphrt.ir.facts import Fact
from graphrt.ir.graph import Graph, Node
from graphrt.ir.inference import results_of
from graphrt.ir.schema import moved


def widen_halves(g: Graph, sums_only: bool = False) -> None:
    """Run each op on float32 copies of its 16-bit operands, if its rule says that it then gives float32 for 16 bits.

    A result is rounded only for the readers that need its declared dtype: an output, a cast to anything but float32,
    control flow, a sequence, and a user's kernel.
    """
    g.apply(_Widening(g, sums_only).widen)


class _Widening:
    def __init__(self, g: Graph, sums_only: bool) -> None:
        self.facts, self.sums_only = g.facts, sums_only
        self.wide: dict[str, str] = {}  # The float32 form of a 16-bit value.
        self.computed_wide: set[str] = set()

    def widen(self, g: Graph, node: Node) -> None:
        if not self._takes_wide(node) or (self.sums_only and not self._is_near_a_sum(g, node)):
            return
        places = {at: name for at, name in enumerate(node.inputs) if self._is_half(name)}
        casts = {name: self.wide.get(name) or g.op("cast", name, dtype="float32") for name in places.values()}
        results = dict(zip(node.outputs, g.again(node, {at: casts[name] for at, name in places.items()}), strict=True))
        wide = {name: result for name, result in results.items() if self._is_half(name)}
        self.facts.update((result, self._wide_fact(name)) for name, result in wide.items())
        results |= {name: g.op("cast", result, dtype=self._dtype(name)) for name, result in wide.items()}
        if g.replace(node, [results[name] for name in node.outputs]):
            self.wide |= casts | wide
            self.computed_wide.update(wide)

    def _is_half(self, name: str) -> bool:
        return bool(name) and self.facts[name].dtype in HALVES

    def _takes_wide(self, node: Node) -> bool:
        signature, halves = node.signature, list(filter(self._is_half, node.inputs))
        if not halves or not signature.is_pure or signature.random:
            return False
        if signature.converts:
            return signature.casts and all(self._dtype(name) == "float32" for name in node.outputs)
        if self.computed_wide.isdisjoint(halves) and (not node.data_inputs() or moved(node)) and not signature.spatial:
            return False  # It gives the same in either width. So a table of weights stays narrow.
        roles = dict(zip(node.inputs, signature.roles(len(node.inputs)), strict=True))
        if any(roles[name] == "host" for name in halves):
            return False
        dtypes = {self._dtype(name) for name, role in roles.items() if name and role == "array"}
        if None in dtypes or (sum("float" in str(dtype) for dtype in dtypes) > 1 and not signature.mixes_floats):
            return False  # The op judges for itself whether floats of two dtypes are an error.
        return self._follows(node, results_of(node.kind, node.attrs, [self._wide_fact(name) for name in node.inputs]))

    def _is_near_a_sum(self, g: Graph, node: Node) -> bool:
        if not self.computed_wide.isdisjoint(node.inputs) and (node.signature.elementwise or moved(node)):
            return True
        return _sums(node) or (node.signature.elementwise and any(map(_sums, g.readers[node.outputs[0]])))

    def _follows(self, node: Node, results: Sequence[Fact]) -> bool:
        wanted = [(at, "float32" if self._is_half(n) else self._dtype(n)) for at, n in enumerate(node.outputs) if n]
        return all(dtype and at < len(results) and results[at].dtype == dtype for at, dtype in wanted)

    def _dtype(self, name: str) -> str | None:
        return self.facts[name].dtype if name else None

    def _wide_fact(self, name: str) -> Any:
        return replace(self.facts[name], dtype="float32") if self._is_half(name) else self.facts.get(name)


def _sums(node: Node) -> bool:
    return node.signature.reduces or node.kind == "global_pool"
