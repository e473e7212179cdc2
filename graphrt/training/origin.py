"""All that decides a run, as its checkpoint records it. A checkpoint serves only the run that wrote it."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import xxhash
from jax.extend.core import Literal

from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.formats.checkpoint import read_header
from graphrt.formats.reading import PathLike, damaged
from graphrt.formats.shelf import let_go
from graphrt.ir import Program, is_inexact
from graphrt.passes.prune import prune
from graphrt.runtime.devices import to_host

VERSION = "1"


@dataclass(frozen=True)
class Origin:
    """A label that starts with "--" or a backtick names an option, whose value a message shows."""

    params: str  # The `digest` of the model's parameters that the run reads, before the first step.
    extra: list[str]  # The names of the weights that are not the model's.
    facts: Mapping[str, Any]  # By label, what must stay the same over a resume.
    settings: Mapping[str, Any]  # What may change for the steps that are left, and so not once none is.
    start: str | None  # The `digest` of the trained weights and the random key, before the first step.
    frozen: Mapping[str, Any] | None  # The size and digest of each float parameter that is read and not trained.
    notes: Mapping[str, Any]

    @property
    def metadata(self) -> dict[str, str]:
        parts = {"facts": self.facts, "settings": self.settings, "start": self.start, "frozen": self.frozen}
        return {
            "training_version": VERSION,
            "initial_params": self.params,
            "extra_params": "\0".join(self.extra),
            "notes": json.dumps({**self.notes, **parts}),
        }


def origin_in(path: PathLike) -> Origin:
    """What a checkpoint records. Older ones lack some parts, and `finetune` kept its facts under its own name."""
    metadata, notes = read_header(path).metadata, notes_in(path)
    if (version := metadata.get("training_version")) != VERSION:
        found = "was not written by training" if version is None else f"has version {version}; this graphrt reads 1"
        raise GraphrtError(f"Cannot resume from {path}: it {found}. It is left as it is. Choose another path.")
    facts, settings = notes.get("facts") or notes.get("finetune", {}), notes.get("settings", {})
    params = metadata.get("initial_params", "")
    return Origin(params, extra_in(path), facts, settings, notes.get("start"), notes.get("frozen"), notes)


def extra_in(path: PathLike) -> list[str]:
    return list(filter(None, read_header(path).metadata.get("extra_params", "").split("\0")))


def notes_in(path: PathLike) -> dict[str, Any]:
    try:
        return dict(json.loads(read_header(path).metadata.get("notes", "{}")))
    except (ValueError, TypeError) as error:
        raise damaged(path, f"its notes are not a JSON object ({error})") from error


def follows(checkpoint: PathLike | None, rule: str) -> bool:
    """Whether a run follows a rule that the oldest runs did not have. One that began without it goes on without it."""
    return not (checkpoint and os.path.lexists(checkpoint)) or bool(notes_in(checkpoint).get(rule))


def difference(then: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """The first thing that both know and that differs, in words that follow "a run with"."""
    for label, value in json.loads(json.dumps(now)).items():
        if (old := then.get(label, value)) != value:
            if not label.startswith(("--", "`")):
                return f"other {label}"
            return f"no {label}" if old is None else f"{label} {old}"
    return None


def another_run(path: PathLike, what: str) -> GraphrtError:
    return GraphrtError(
        f"{path} belongs to a run with {what}, and can only go on with the same. It is left as it is. "
        "To start afresh, remove it or choose another path."
    )


def digest(tensors: Mapping[str, Any]) -> str:
    hasher = xxhash.xxh3_64()
    for name in sorted(tensors):
        hasher.update(os.fsencode(name))
        hasher.update(np.ascontiguousarray(to_host(tensors[name])).reshape(-1).view(np.uint8).data)
        let_go(tensors[name])
    return hasher.hexdigest()


def digests_by_name(params: Mapping[str, Any]) -> dict[str, list[Any]]:
    return {name: [array.size, digest({"": array})] for name, array in params.items() if is_inexact(array.dtype)}


def optimizer_digest(optimizer: Any, weights: Mapping[str, Any]) -> str:
    """A digest of the numbers in an optimiser's formula: its rates, decays and schedules."""
    whole = require("optax", extra="train").with_extra_args_support(optimizer)

    def first_update(weights: Any) -> Any:
        zero = np.float32(0)
        return whole.update(weights, whole.init(weights), weights, value=zero, grad=weights, value_fn=lambda _: zero)

    traced = jax.make_jaxpr(first_update)(dict(weights))
    constants = (value for value in traced.consts if not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))
    numbers = [np.ravel(np.real(value)).astype(np.float64) for value in (0, 1, *_literals(traced), *constants)]
    return digest({"": np.unique(np.concatenate(numbers))})


def require_source(path: PathLike, program: Program, params: Mapping[str, Any], adapted: list[str]) -> None:
    """Trained weights suit only the frozen ones that they were trained with. `adapted` are those with LoRA factors."""
    if (frozen := origin_in(path).frozen) is not None:
        here = digests_by_name({name: params[name] for name in frozen if name in params})
        others = [name for name, (size, _) in here.items() if size == frozen[name][0] and here[name] != frozen[name]]
        found = f"{others[0]!r} has other values" if others else None
    else:
        began = origin_in(path).params
        fits = not adapted or any(digest({n: params[n] for n in read}) == began for read in _readable(program, adapted))
        found = None if fits else "its weights have other values"
    if found:
        raise GraphrtError(f"The run of {path} did not begin with this source: {found}. Give the model of that run.")


def _readable(program: Program, adapted: list[str]) -> Iterator[frozenset[str]]:
    """The sets of parameters that a run may have read, if its checkpoint does not say what it fetched."""
    needs = {param.name: frozenset([param.name]) for param in program.params}
    for op in program.ops:
        needs |= dict.fromkeys(op.outputs, frozenset().union(*(needs.get(name, ()) for name in op.inputs if name)))
    whole = frozenset(param.name for param in prune(program).params)
    sets = {whole, *needs.values()}
    return (read for read in sorted(sets, key=len, reverse=True) if read.issuperset(adapted))


def _literals(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield from (operand.val for operand in equation.invars if isinstance(operand, Literal))
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from _literals(inner)
