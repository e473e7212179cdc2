"""Name what is prepared from weights by how it is computed, so that all of a model's `fetch` lists can share it."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from graphrt.ir import Op, Program
from graphrt.ir.program import new_hash
from graphrt.ir.schema import SIGNATURES

T = TypeVar("T")


class Sharing:
    """The view that one program has of `store`, which belongs to one set of weights. Without one, nothing is shared."""

    def __init__(self, program: Program, store: dict[str, Any] | None) -> None:
        self._store = store
        self._origins = {"": ""} | {param.name: repr(param.name) for param in program.params}
        for op in program.ops if store is not None else ():
            if all(name in self._origins for name in op.inputs) and is_pure(op):
                key = self._key(op)
                self._origins.update((name, f"{key}:{index}") for index, name in enumerate(op.outputs) if name)

    def value(self, name: str, value: T) -> T:
        """`value`, or the equal one that another program has kept."""
        if self._store is None or name not in self._origins:
            return value
        return self._store.setdefault(self._origins[name], value)

    def kernel(self, op: Op, bind: Callable[..., T], *args: Any) -> T:
        """`bind(*args)`, or what it gave another program for such an op with the same constant operands."""
        if self._store is None:
            return bind(*args)
        if (key := self._key(op)) not in self._store:
            self._store[key] = bind(*args)
        return self._store[key]

    def _key(self, op: Op) -> str:
        return new_hash(repr(_described(op, self._origins)).encode()).hexdigest()


def is_pure(op: Op) -> bool:
    """Whether the same operands give the same results, and nothing else happens."""
    return op.kind == "_fused" or SIGNATURES[op.kind].is_pure


def _described(op: Op, origins: Mapping[str, Any]) -> Any:
    attrs = {name: _nameless(value) if isinstance(value, Program) else value for name, value in op.attrs.items()}
    return op.kind, attrs, [origins.get(name) for name in op.inputs]


def _nameless(program: Program) -> Any:
    """Passes number the values that they add, so the same body has other names in another plan."""
    names = ("", *program.arguments, *(name for op in program.ops for name in op.outputs))
    numbers = {name: number for number, name in reversed(list(enumerate(names)))}
    return [_described(op, numbers) for op in program.ops], [numbers[output.value] for output in program.outputs]
