"""How the writer of an op is called."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from graphrt.convert.custom import USER_FORMS
from graphrt.convert.onnx.registry import COMPLEX, FORMS
from graphrt.errors import GraphrtError
from graphrt.ir.schema import REQUIRED, SIGNATURES


@dataclass(frozen=True)
class Form:
    kind: str
    function: Callable[..., Any]

    def __call__(self, g: Any, operands: Sequence[Any], attrs: Mapping[str, Any], outputs: int) -> Any:
        taken, defaults = _parameters(self.function), SIGNATURES[self.kind].defaults
        takes_all = any(item.kind is item.VAR_KEYWORD for item in taken.values())
        for name, value in attrs.items():
            if name not in taken and not takes_all and value != defaults.get(name, REQUIRED):
                raise GraphrtError(f"With {name}={value!r} it has no ONNX form.")
        attrs = {name: value for name, value in attrs.items() if takes_all or name in taken}
        given = {"outputs": outputs, "kind": self.kind}
        return self.function(g, *operands, **attrs, **{name: given[name] for name in given.keys() & taken.keys()})


@cache
def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def form_of(kind: str, is_complex: bool = False) -> Form | None:
    function = (is_complex and COMPLEX.get(kind)) or USER_FORMS.get(kind) or FORMS.get(kind)
    return Form(kind, function) if function else None
