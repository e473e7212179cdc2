"""Turn a Paddle graph into a program: single assignment, closed sub-programs, and our own ops."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from graphrt.convert import custom
from graphrt.convert.paddle import lowerings  # noqa: F401  Registers the lowerings.
from graphrt.convert.paddle.arguments import call, read_all
from graphrt.convert.paddle.builder import Binding, BlockBuilder, Var
from graphrt.convert.paddle.graph import Block, Graph, Node
from graphrt.convert.paddle.registry import PADDLE_LOWERINGS
from graphrt.convert.paddle.trim import trim
from graphrt.errors import GraphrtError
from graphrt.ir import Program, TensorType, is_inexact

MAX_STRUCTURAL_SIZE = 32
"""An integer or bool weight with up to this many elements is a shape or the like, and becomes a constant."""


def lower(graph: Graph, weights: Mapping[str, np.ndarray]) -> Program:
    scope = BlockBuilder((*graph.block.args, *weights, *graph.block.writes), is_legacy=graph.format == "legacy")
    for name, type_ in graph.block.args.items():
        scope.variables[name], scope.types[name] = scope.input(name, type_.shape, type_.dtype), type_
    for name, array in weights.items():
        scope.variables[name], scope.types[name] = name, TensorType(array.shape, array.dtype.name)
        if not is_inexact(array.dtype) and array.size <= MAX_STRUCTURAL_SIZE:
            scope.constant(array, name=name)
    scope.names.update(scope.variables)
    _Lowerer(graph).block(scope, graph.block)
    for name, array in weights.items():
        if name not in scope.constants:
            trainable = not graph.weights[name].is_buffer and name not in scope.statistics
            scope.param(name, array.shape, array.dtype, trainable=trainable)
    seen: Counter[str] = Counter()
    for name, variable in zip(graph.output_names, graph.block.results, strict=True):
        value = scope.variables.get(variable)
        if not isinstance(value, str):
            raise GraphrtError(f"The output {name!r} is {variable!r}, which no op that graphrt computes defines.")
        type_ = scope.types.get(value, TensorType())
        scope.output(f"{name}@{seen[name]}" if seen[name] else name, value, type_.shape, type_.dtype)
        seen[name] += 1
    return trim(scope.build())


def check_supported(graph: Graph) -> None:
    """Name all the ops that have no lowering at once."""
    known = {
        "if",
        "while",
        *PADDLE_LOWERINGS[graph.format],
        *(op for source, op in custom.USER_LOWERINGS if source == "paddle"),
    }
    missing = Counter(node.type for node in graph.block.walk() if node.type not in known)
    if missing:
        listed = ", ".join(f"{name} ({count})" for name, count in sorted(missing.items()))
        raise GraphrtError(
            f"It uses Paddle ops that graphrt does not support: {listed}. "
            "Map each to your own function with @graphrt.lowering('paddle', name)."
        )


class _Lowerer:
    def __init__(self, graph: Graph) -> None:
        self.table = PADDLE_LOWERINGS[graph.format]
        self.reads = graph.block.reads

    def block(self, scope: BlockBuilder, block: Block) -> None:
        last_writers = {name: node for node in block.nodes for name in _assigned(node)}
        for node in block.nodes:
            scope.node, scope.origin = node, next(iter(node.results), node.type)
            mark = scope.mark()
            try:
                bindings = self._node(scope, node)
            except GraphrtError as error:
                raise GraphrtError(f"{node.label}: {error}") from error
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                raise GraphrtError(f"{node.label} is malformed ({type(error).__name__}: {error}).") from error
            # A variable that is assigned several times gives its name to its last value.
            named = {
                name: value
                for name, value in bindings.items()
                if isinstance(value, str) and last_writers.get(name) is node and name not in scope.names
            }
            renamed = scope.rename(mark, {value: name for name, value in named.items()})
            for name, binding in bindings.items():
                if isinstance(binding, tuple):
                    scope.variables[name] = tuple(renamed.get(value, value) for value in binding)
                    continue
                value = renamed.get(binding, binding)
                if value != name and (name in named or value in scope.types):
                    value = _alias(scope, value, name if name in named else None)
                scope.variables[name], scope.types[value] = value, node.types.get(name) or self._type(scope, name)
            scope.names.update(named)

    def _type(self, scope: BlockBuilder, name: str) -> TensorType:
        """The type of a variable that a block overwrites in place."""
        before = scope.variables.get(name)
        return scope.types.get(before, TensorType()) if isinstance(before, str) else TensorType()

    def _node(self, scope: BlockBuilder, node: Node) -> dict[str, Binding]:
        if node.type == "if":
            return self._branch(scope, node)
        if node.type == "while":
            return self._loop(scope, node)
        if node.type == "builtin.split" and not any(self.reads[name] for name in node.results):
            return {}  # It may unpack what only a backward pass needs, and we do not compute.
        if node.type in self.table:
            return call(scope, node, self.table[node.type])
        return _call_custom(scope, node)

    def _branch(self, scope: BlockBuilder, node: Node) -> dict[str, Binding]:
        effects = self._effects(scope, node)
        needed = [name for block in node.blocks for name in block.free] + effects
        arms = []
        for block in node.blocks:
            inner, captures = _enter(scope, needed, {})
            self.block(inner, block)
            results = read_all(inner, node, block.results) + [_current(inner, node, name) for name in effects]
            arms.append(_leave(scope, inner, captures, results))
        names = node.results + effects
        condition = read_all(scope, node, node.inputs["0"])[0]
        values = scope.ops("if", condition, *captures, outputs=len(names), then=arms[0], otherwise=arms[1])
        return dict(zip(names, values, strict=True))

    def _loop(self, scope: BlockBuilder, node: Node) -> dict[str, Binding]:
        (body,) = node.blocks
        condition, *initial = read_all(scope, node, tuple(node.operands))
        effects = self._effects(scope, node)
        initial += [_current(scope, node, name) for name in effects]
        carried = dict(body.args) | {name: node.types.get(name) or self._type(scope, name) for name in effects}
        inner, captures = _enter(scope, body.free, carried, is_loop=True)
        self.block(inner, body)
        again, *results = read_all(inner, node, (*body.results, *effects))
        program = _leave(scope, inner, captures, [inner.reshape(again), *results])
        operands = (None, scope.reshape(condition), *initial, *captures)
        values = scope.ops("loop", *operands, outputs=len(initial), body=program, carried=len(initial))
        return dict(zip(node.results + effects, values, strict=True))

    def _effects(self, scope: BlockBuilder, node: Node) -> list[str]:
        """The outer variables that the node's blocks assign, and that are read afterwards or by a later iteration."""
        written = dict.fromkeys(name for block in node.blocks for name in block.writes if name not in block.args)
        free = {
            name for block in node.blocks for name in block.free if name in scope.variables or _is_array(node, name)
        }
        return [name for name in written if name in free or self.reads[name] > sum(b.reads[name] for b in node.blocks)]


def _assigned(node: Node) -> list[str]:
    return node.results + [name for block in node.blocks for name in block.writes]


def _is_array(node: Node, name: str) -> bool:
    return node.types.get(name, TensorType()).sequence


def _alias(scope: BlockBuilder, value: Var, name: str | None) -> Var:
    if value in scope.constants:
        return scope.constant(scope.constants[value], name=name)
    alias = scope.op("identity", value, name=name)
    if value in scope.ranges:
        scope.ranges[alias] = scope.ranges[value]
    if value in scope.counts:
        scope.counts[alias] = scope.counts[value]
    return alias


def _current(scope: BlockBuilder, node: Node, name: str) -> Var:
    """A variable's value. On a path that never assigns it, Paddle's is undefined, and ours is empty."""
    if name in scope.variables or _is_array(node, name):
        return read_all(scope, node, (name,))[0]
    return scope.constant(np.zeros(0), node.types.get(name, TensorType()).dtype or "float32")


def _enter(
    outer: BlockBuilder, needed: Sequence[str], carried: Mapping[str, TensorType], *, is_loop: bool = False
) -> tuple[BlockBuilder, dict[Var, Var]]:
    """A scope for a block, and the inner name of each outer value that it captures. Constants are copied instead."""
    inner = BlockBuilder(is_legacy=outer.is_legacy)
    captures: dict[Var, Var] = {}

    def declare(type_: TensorType) -> Var:
        name = inner.input(f"%in{len(inner.types)}", sequence=type_.sequence)
        inner.types[name] = type_
        return name

    def capture(value: Var) -> Var:
        type_ = outer.types.get(value, TensorType())
        if value in outer.constants:
            copy = inner.constant(outer.constants[value])
            inner.types[copy] = type_
            return copy
        if value not in captures:
            captures[value] = declare(type_)
            if value in outer.ranges:
                inner.ranges[captures[value]] = tuple(map(capture, outer.ranges[value]))
            if value in outer.counts:
                inner.counts[captures[value]] = capture(outer.counts[value])
        return captures[value]

    for _ in range(2 * is_loop):  # The iteration number and the condition.
        declare(TensorType())
    inner.variables.update({name: declare(type_) for name, type_ in carried.items()})
    for name in needed:
        if name in outer.variables and name not in inner.variables:
            binding = outer.variables[name]
            inner.variables[name] = capture(binding) if isinstance(binding, str) else tuple(map(capture, binding))
    return inner, captures


def _leave(outer: BlockBuilder, inner: BlockBuilder, captures: Mapping[Var, Var], results: Sequence[Var]) -> Program:
    outer.statistics.update(value for value, name in captures.items() if name in inner.statistics)
    for index, value in enumerate(results):
        inner.output(str(index), value)
    return inner.build()


def _call_custom(scope: BlockBuilder, node: Node) -> dict[str, Binding]:
    inputs, outputs = (
        [slots[slot] for slot in (sorted(slots) if scope.is_legacy else slots)] for slots in (node.inputs, node.outputs)
    )
    operands = [value for names in inputs for value in (read_all(scope, node, names) if names else [None])]
    attrs = {name: value for name, value in node.attrs.items() if name not in ("struct_name", "with_quant_attr")}
    results = custom.USER_LOWERINGS["paddle", node.type](scope, *operands, **attrs)
    names = [name for slot in outputs for name in slot]
    return dict(zip(names, (results,) if isinstance(results, str) else results, strict=False))
