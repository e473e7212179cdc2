"""Find the sums over a picture that an export has divided by a number, which may even be folded into a weight.

Each value grows as some power of the picture's side: a sum over a map as the square. Such a sum keeps its meaning at
another size only if what grows alike makes up for it, as a softmax, another sum or the map's own shape does.
"""

import math
import operator
from collections.abc import Iterable, Iterator

from graphrt.edit.extents import Extent, Factors, exported
from graphrt.edit.resizing import SIDES, Resized, refusal
from graphrt.ir import Op, is_float
from graphrt.ir.graph import Node
from graphrt.ir.lanes import lanes_of
from graphrt.ir.schema import READ, SIGNATURES, attributes_of, operands_in, picked
from graphrt.ir.sizes import Symbol
from graphrt.passes.fusion.algebra import PRODUCT_KINDS, SUM_KINDS
from graphrt.passes.fusion.patterns import close_to

_GAINS = {
    **dict.fromkeys(("reduce_sum", "reduce_l1", "reduce_prod", "reduce_logsumexp"), 1),
    **dict.fromkeys(("cumsum", "cumprod", "logcumsumexp"), 1),
    "reduce_l2": 0.5,
    "softmax": -1,
}
_EXPONENTS = {"mul": (1, 1), "div": (1, -1), "neg": (1,), "sqrt": (0.5,), "rsqrt": (-0.5,), "reciprocal": (-1,)}


def refuse_hidden_counts(resized: Resized) -> None:
    growth = _Growth(resized)
    for node in resized.source.nodes:
        growth.visit(node)
    growth.refuse_sums(resized.source.end.inputs)


class _Growth:
    def __init__(self, resized: Resized) -> None:
        self.resized, self.g = resized, resized.source
        self.powers: dict[str, float] = {}
        self.sums: dict[str, Op] = {}  # The values that grow because of a sum, each with that sum.
        self.counts: dict[str, set[int]] = {}  # How many elements of the export's picture went into each of a value's.

    def visit(self, node: Node) -> None:
        op, read = node.op, operands_in(node, *READ)
        self._refuse_inner_sums(op)
        self._refuse_tiles(node)
        if (power := self._inherited(node)) is None:
            self.refuse_sums(read)
        sides, count = self._combined(op)
        power = (power or 0) + (gain := sides * _gain(op))
        cause = next((self.sums[name] for name in read if name in self.sums), op if gain > 0 else None)
        counts = {n for name in read for n in self.counts.get(name, ())}
        if node.kind in PRODUCT_KINDS:
            self._refuse_stated_count(node, counts)
        elif not (sides or node.signature.views):
            counts = set()
        for name in filter(None, op.outputs):
            self.powers[name] = power if cause else self._of_size(name) or power
            self.counts[name] = {count * n for n in (1, *counts)} if sides else counts
            if cause and power > 1e-6:
                self.sums[name] = cause

    def refuse_sums(self, names: Iterable[str]) -> None:
        if cause := next((self.sums[name] for name in names if name in self.sums), None):
            raise refusal(cause, "sums over the picture, and a number or a weight may stand for the count of its terms")

    def _inherited(self, node: Node) -> float | None:
        """The power that the result has from the operands, or None if the op does not keep to powers."""
        signature, powers = node.signature, [self.powers.get(name, 0) for name in node.inputs]
        if node.kind in _EXPONENTS:
            return sum(map(operator.mul, powers, _EXPONENTS[node.kind]))
        if node.kind == "pow" and not powers[1] and (exponent := self.g.facts[node.inputs[1]].single) is not None:
            return powers[0] * exponent if type(exponent) is not Symbol else None
        if signature.product:
            return sum(powers if node.kind == "einsum" else powers[:2])
        if node.kind in SUM_KINDS:
            return max(powers)
        if signature.views or signature.reduces or signature.pools or _gain(node.op) > 0:
            return powers[0]
        return max((powers[at] for at in picked(node)), default=None)

    def _combined(self, op: Op) -> tuple[int, int]:
        """How many sides of the picture the op combines its operand along, and how many elements that is."""
        signature, found = SIGNATURES[op.kind], [(0, 1)]
        if not (_gain(op) or signature.reduces or signature.pools):
            return found[0]
        if _has_windows(op) and any(self._varying(op.outputs[0])):  # Those are alike at any size.
            return found[0]
        lanes = lanes_of(op, [self.resized.old.get(name) for name in op.inputs])
        for at in signature.places(True, len(op.inputs)) if signature.product else [0]:
            apart = {lane.operands.get(at) for lane in lanes}
            dims = [(sides, size) for axis, sides, size in self._varying(op.inputs[at]) if axis not in apart]
            found.append((sum(sides for sides, _ in dims), math.prod(size for _, size in dims)))
        return max(found)

    def _varying(self, name: str) -> Iterator[tuple[int, int, int]]:
        """Each axis that follows the picture, with the number of sides in it, and its size in the export."""
        for axis, factors in enumerate(self.resized.dims(name) if name else ()):
            is_part = type(self.g.facts[name].dim(axis)) is int and any(isinstance(n, Extent) for n in factors)
            if sides := _sides(factors) or len(SIDES) * is_part:  # Such as the tokens without the first.
                yield axis, sides, exported(factors)

    def _of_size(self, name: str) -> int:
        """The power of a number that is computed from shapes."""
        if type(size := self.resized.facts[name].single) is not Symbol:
            return 0
        return sum(_sides(self.resized.factors.get(atom, ())) for atom in size.atoms or (size,))

    def _refuse_stated_count(self, node: Node, counts: set[int]) -> None:
        """Such as the factor that turns a mean into a sum, or that makes a variance unbiased."""
        forms = {form for n in counts if n > 2 for form in (n, n - 1, n / (n - 1), math.sqrt(n))}
        dtype = self.g.facts[node.outputs[0]].dtype
        for numbers in self.resized.numbers_of(node.op) if forms and is_float(dtype) and node.kind != "pow" else ():
            number = abs(float(numbers[0]))
            is_one_factor = number not in (0, 1) and (numbers == numbers[0]).all()
            if is_one_factor and any(close_to(max(number, 1 / number), form, dtype) for form in forms):
                raise refusal(node.op, f"reads {number:g}, which may stand for the number of cells in a map")

    def _refuse_tiles(self, node: Node) -> None:
        """That is how an adaptive pool is exported. Windows of 2 are those of an ordinary one that halves a map."""
        kernel = node.attrs.get("kernel", ()) if node.signature.pools else ()
        if max(kernel, default=0) <= 2 or kernel != node.attr("strides") or any(node.attr("pads")):
            return
        first = 2 if node.attr("layout") == "nchw" else 1
        windows = [
            (kernel[axis - first], n) for axis, _, n in self._varying(node.inputs[0]) if 0 <= axis - first < len(kernel)
        ]
        if any(self._varying(node.outputs[0])) and not any(size % window for window, size in windows):
            raise refusal(node.op, "tiles the map, so its windows may stand for a fixed number of parts")

    def _refuse_inner_sums(self, op: Op) -> None:
        """Sizes are not followed into a branch or a loop, so any sum in there may be over the picture."""
        if op.subprograms and any(any(self._varying(name)) for name in op.inputs):
            inner = (item for program in op.subprograms for item in program.walk())
            if found := next((item for item in inner if _gain(item) > 0 and not _has_windows(item)), None):
                raise refusal(found, f"may sum over the picture, inside the {op.label}")


def _gain(op: Op) -> float:
    """The power of the number of elements that the op combines, as which its result grows."""
    attrs = attributes_of(op)
    if op.kind in ("lp_pool", "lp_normalize") or (op.kind == "global_pool" and attrs["mode"] == "lp"):
        return (-1 if op.kind == "lp_normalize" else 1) / attrs["p"]
    return 1 if SIGNATURES[op.kind].product else _GAINS.get(op.kind, 0)


def _has_windows(op: Op) -> bool:
    return SIGNATURES[op.kind].pools or "strides" in SIGNATURES[op.kind].attributes


def _sides(factors: Factors) -> int:
    extents = (n for n in factors if isinstance(n, Extent))
    return sum(1 if n.kind in SIDES else max(map(_sides, n.parts), default=0) for n in extents)
