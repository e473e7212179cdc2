"""A Paddle program as both readers hand it over: blocks of nodes over named variables, which may be reassigned."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from graphrt.errors import GraphrtError
from graphrt.ir import TensorType
from graphrt.ir.verify import MAX_NESTING, MAX_OPS

MAX_PROGRAM_BYTES = 512 << 20

Format = Literal["legacy", "pir"]
Slots = Mapping[str, tuple[str, ...]]
"""Variables by slot. A legacy slot has a name. A PIR slot is a position, "0", "1", ..., and is empty if omitted."""


@dataclass(frozen=True, eq=False)
class Node:
    """One op. `if` and `while` hold blocks, and have positional slots in both formats."""

    type: str
    inputs: Slots
    outputs: Slots
    attrs: Mapping[str, Any] = field(default_factory=dict)
    types: Mapping[str, TensorType] = field(default_factory=dict)  # What the file declares for its variables.
    blocks: tuple[Block, ...] = ()
    counts: Mapping[str, int] = field(default_factory=dict)  # By slot, how many tensors a PIR result packs.

    @property
    def operands(self) -> list[str]:
        return [name for names in self.inputs.values() for name in names]

    @property
    def results(self) -> list[str]:
        return [name for names in self.outputs.values() for name in names]

    @property
    def label(self) -> str:
        return f"{self.type} op {next(iter(self.results), '')!r}"


@dataclass(frozen=True, eq=False)
class Block:
    nodes: tuple[Node, ...] = ()
    results: tuple[str, ...] = ()
    args: Mapping[str, TensorType] = field(default_factory=dict)

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for block in node.blocks:
                yield from block.walk()

    @cached_property
    def reads(self) -> Counter[str]:
        """How often each variable is read, at any depth."""
        counts = Counter(self.results)
        for node in self.nodes:
            counts.update(node.operands)
            for block in node.blocks:
                counts.update(block.reads)
        return counts

    @cached_property
    def writes(self) -> tuple[str, ...]:
        """The variables that may be assigned, at any depth."""
        return tuple(dict.fromkeys(name for node in self.walk() for name in node.results))

    @cached_property
    def free(self) -> tuple[str, ...]:
        """The variables that may be read before the block assigns them."""
        assigned, free = set(self.args), []
        for node in self.nodes:
            inner = [name for block in node.blocks for name in block.free]
            free += [name for name in (*node.operands, *inner) if name not in assigned]
            assigned.update(node.results)
        return tuple(dict.fromkeys(free + [name for name in self.results if name not in assigned]))


class Weight(NamedTuple):
    type: TensorType
    is_buffer: bool  # The file says that it is not a parameter: a mask, a table of positions.


@dataclass(frozen=True)
class Graph:
    """`block.args` are the model's inputs, and `block.results` its outputs, which callers see as `output_names`."""

    format: Format
    block: Block
    output_names: tuple[str, ...]
    weights: Mapping[str, Weight]


def positional(names: list[str] | tuple[str, ...]) -> Slots:
    return {str(index): (name,) if name else () for index, name in enumerate(names)}


def check_size(ops: int, depth: int) -> None:
    if ops > MAX_OPS:
        raise GraphrtError(f"It has more than {MAX_OPS:,} ops, which is the limit.")
    if depth > MAX_NESTING:
        raise GraphrtError(f"Its blocks are nested more than {MAX_NESTING} deep, which is the limit.")
