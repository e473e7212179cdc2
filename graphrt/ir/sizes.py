"""Sizes that are not known until a run, and arithmetic on them. A size is taken to fit in 31 bits."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from typing import Any

_serials = itertools.count()
_MOST_TERMS = 8  # Of a product or a broadcast. Beyond that a symbol forgets how it was made, so the sweep stays linear.


class Symbol:
    """One integer. Two sizes are surely equal if they are the same object."""

    __slots__ = ("atoms", "covers", "factor", "name", "natural", "serial")

    def __init__(self, name: str | None = None, natural: bool = True) -> None:
        self.name = name  # That of an input's dim.
        self.natural = natural  # It is never negative.
        self.serial = next(_serials)
        self.factor = 1
        self.atoms: tuple[Symbol, ...] = ()  # If there are any, it is their product times `factor`.
        self.covers: frozenset[Symbol] = frozenset()  # It is the broadcast of these.

    def __repr__(self) -> str:
        return self.name or f"?{self.serial}"


Size = Any
"""An int, a Symbol, or None where nothing is known."""


def is_natural(n: Size) -> bool:
    return n.natural if type(n) is Symbol else n is not None and n >= 0


def differ(a: Size, b: Size) -> bool:
    """Whether they surely do."""
    return type(a) is type(b) is int and a != b


def derived(*recipe: Any, natural: bool = True) -> Size:
    """A size that `recipe` decides, so that the same recipe gives the same symbol."""
    return None if None in recipe else _derived(recipe, natural)


@functools.lru_cache(4096)
def _derived(recipe: tuple[Any, ...], natural: bool) -> Symbol:
    return Symbol(natural=natural)


def terms(sizes: Iterable[Size]) -> tuple[int, list[Symbol]]:
    """The product of `sizes`, none of which is None, as a number and a list of symbols."""
    factor = 1
    atoms: list[Symbol] = []
    for n in sizes:
        if type(n) is Symbol:
            factor *= n.factor
            atoms += n.atoms or (n,)
        else:
            factor *= n
    return factor, atoms


def product(sizes: Iterable[Size]) -> Size:
    sizes = tuple(sizes)
    return None if None in sizes else _from_terms(*terms(sizes))


def quotient(above: Iterable[Size], below: Iterable[Size]) -> Size:
    """The ratio of two products, if the one below, which is not 0, surely divides the one above."""
    above, below = tuple(above), tuple(below)
    if None in above or None in below:
        return None
    (factor, atoms), (divisor, cancelled) = terms(above), terms(below)
    for atom in cancelled:
        if atom not in atoms:
            return None
        atoms.remove(atom)
    return _from_terms(factor // divisor, atoms) if divisor and factor % divisor == 0 else None


def _from_terms(factor: int, atoms: list[Symbol]) -> Size:
    if not atoms or not factor:
        return factor
    if factor == 1 and len(atoms) == 1:
        return atoms[0]
    if len(atoms) > _MOST_TERMS or abs(factor) >= 2**31:
        return None
    return _monomial(factor, tuple(sorted(atoms, key=lambda atom: atom.serial)))


@functools.lru_cache(4096)
def _monomial(factor: int, atoms: tuple[Symbol, ...]) -> Symbol:
    symbol = Symbol(natural=factor > 0 and all(atom.natural for atom in atoms))
    symbol.factor, symbol.atoms = factor, atoms
    return symbol


def plus(a: Size, b: Size) -> Size:
    if a is None or b is None:
        return None
    if type(a) is not Symbol and type(b) is not Symbol:
        return a + b
    if a == 0 or b == 0:
        return a or b
    if a is b:
        return product((2, a))
    return derived("sum", frozenset((a, b)), natural=is_natural(a) and is_natural(b))


def total(sizes: Iterable[Size]) -> Size:
    return functools.reduce(plus, sizes, 0)


def stretched(a: Size, b: Size) -> Size:
    """The size that `a` and `b` broadcast to."""
    if a == b or b == 1:
        return a
    if a == 1 or type(b) is int:
        return b
    if type(a) is int:
        return a
    if a is None or b is None:
        return None
    covers = (a.covers or {a}) | (b.covers or {b})
    return _covering(frozenset(covers)) if len(covers) <= _MOST_TERMS else None


@functools.lru_cache(4096)
def _covering(covers: frozenset[Symbol]) -> Symbol:
    symbol = _one_of(covers)
    symbol.covers = covers
    return symbol


@functools.lru_cache(4096)
def unless_zero(n: Symbol, other: Size) -> Symbol:
    """`n`, or `other` where that is 0."""
    return _one_of({n, other}) if type(other) is Symbol else Symbol()


def _one_of(symbols: Iterable[Symbol]) -> Symbol:
    names = {symbol.name for symbol in symbols}
    return Symbol(names.pop() if len(names) == 1 else None)
