"""A chat template, as transformers renders it. It is a stranger's code, so it runs in Jinja's sandbox, on a budget."""

import datetime
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NoReturn

from graphrt.errors import GraphrtError
from graphrt.extras import require

require("jinja2", extra="text")

from jinja2 import nodes  # noqa: E402
from jinja2.sandbox import ImmutableSandboxedEnvironment  # noqa: E402

MOST_TURNS = 2_000_000  # Of loops and calls.
LONGEST = 1 << 25  # Characters or items.
_TURNS: ContextVar[Iterator[int]] = ContextVar("turns")
_GENERATION = re.compile(r"({%[-+]?\s*)(end)?generation(\s*[-+]?%})")  # A tag of transformers that changes no text.


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**"))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(x) if hasattr(x, "__len__") else x.bit_length() if type(x) is int else 1 for x in (left, right)]
        size = sum(sizes)
        if operator != "+" and (type(left) is int) != (type(right) is int):
            size = left * sizes[1] if type(left) is int else sizes[0] * right
        elif type(left) is type(right) is int:
            size = 1024 * (sizes[0] * right if operator == "**" else size)  # Large numbers cost far more than texts.
        _require_short(size)
        return super().call_binop(context, operator, left, right)

    def call(self, context: Any, function: Any, /, *args: Any, **named: Any) -> Any:  # type: ignore[override]
        _take_turn()
        return super().call(context, function, *args, **named)


class Template:
    def __init__(self, source: str, names: Mapping[str, str]) -> None:
        """`names` are variables, such as `bos_token`."""
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        sandbox.filters |= {"tojson": _as_json, "counted": _counted, "short": _short}
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": _now, **names}  # type: ignore[arg-type]
        try:
            tree = sandbox.parse(_GENERATION.sub(r"\1\2with\3", source))
            for loop in list(tree.find_all(nodes.For)):
                loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None)
            for joined in list(tree.find_all(nodes.Concat)):
                joined.nodes = [nodes.Filter(part, "short", [], [], None, None) for part in joined.nodes]
            self._template = sandbox.from_string(tree)
        except Exception as error:  # Jinja hands the code to Python's compiler, whose errors are of any kind.
            raise GraphrtError(f"The model's chat template is not valid Jinja: {error}.") from error

    def rendered(self, messages: list[dict[str, Any]], for_answer: bool) -> str:
        """With `for_answer`, the text ends where the assistant is to go on."""
        _TURNS.set(iter(range(MOST_TURNS, 0, -1)))
        parts, size = [], 0
        try:
            for part in self._template.generate(messages=messages, add_generation_prompt=for_answer, tools=None):
                parts.append(part)
                _require_short(size := size + len(part))
        except Exception as error:  # A template can raise anything.
            raise GraphrtError(f"The model's chat template fails on these messages: {str(error)[:300]}") from error
        return "".join(parts)


def _take_turn() -> None:
    if not next(_TURNS.get(), 0):
        raise GraphrtError(f"It takes more than {MOST_TURNS:,} turns of loops and calls.")


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _take_turn()
        yield item


def _short(part: Any) -> str:
    _require_short(len(text := str(part)))
    return text


def _require_short(size: float) -> None:
    if size > LONGEST:
        raise GraphrtError(f"It makes a value larger than {LONGEST:,} characters.")


def _as_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise GraphrtError(message)


def _now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)
