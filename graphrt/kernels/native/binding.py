"""How a native kernel is bound.

Its row of the table is called once per op, with the op's attributes and an item for each operand: the array if it is a
constant, None if it is omitted, and else LATER. It returns None if it does not suit them. Otherwise it returns what
each run calls with all the operands, which may in turn return NotImplemented. The op's body then takes over, so it
alone words the errors and knows the rare cases.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

LATER: Any = type("Later", (), {"__repr__": lambda _: "LATER"})()


class Absorbing(NamedTuple):
    """A kernel that keeps what it needs of the constant operands, and is called only with the others."""

    call: Callable[..., Any]
