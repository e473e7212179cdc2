"""The table of ONNX forms.

A form is `function(g, *operands, **attributes)`, with the signature of its op. It adds ONNX nodes to the graph `g`,
or other ops of ours, and returns the value of each result.

    @writes("leaky_relu")
    def leaky_relu(g: Graph, x: Value, *, alpha: float) -> Value:
        return g.node("LeakyRelu", x, alpha=alpha)

An attribute that the form does not take is refused unless it has its default value. A form may also take `outputs`,
the number of results that are wanted. What nothing reads is dropped afterwards.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from graphrt.convert.custom import USER_FORMS
from graphrt.errors import GraphrtError
from graphrt.ir.schema import REQUIRED, SIGNATURES

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Form:
    kind: str
    function: Callable[..., Any]

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def __call__(self, g: Any, operands: Sequence[Any], attrs: Mapping[str, Any], outputs: int) -> Any:
        taken, defaults = self._parameters, SIGNATURES[self.kind].defaults
        takes_all = any(item.kind is item.VAR_KEYWORD for item in taken.values())
        for name, value in attrs.items():
            if name not in taken and not takes_all and value != defaults.get(name, REQUIRED):
                raise GraphrtError(f"With {name}={value!r} it has no ONNX form.")
        attrs = {name: value for name, value in attrs.items() if takes_all or name in taken}
        given = {"outputs": outputs, "kind": self.kind}
        return self.function(g, *operands, **attrs, **{name: given[name] for name in given.keys() & taken.keys()})


FORMS: dict[str, Form] = {}
COMPLEX: dict[str, Form] = {}  # For an op with a complex operand.


def form_of(kind: str) -> Form | None:
    return Form(kind, USER_FORMS[kind]) if kind in USER_FORMS else FORMS.get(kind)


def writes(*kinds: str, table: dict[str, Form] = FORMS) -> Callable[[F], F]:
    """Register the form of these ops. One that serves several may take `kind`."""

    def register(function: F) -> F:
        for kind in kinds:
            assert kind not in table, kind
            table[kind] = Form(kind, function)
        return function

    return register
