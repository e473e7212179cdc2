"""What a decoder's graph says: which inputs are its cache, which output is its logits, and where its head begins."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import DTYPES, Input, Output, Program, TensorType, is_inexact
from graphrt.ir.inference import infer
from graphrt.ir.schema import SIGNATURES, moved
from graphrt.passes.prune import prune
from graphrt.tasks.data.texts import inputs_by_role


class Past(NamedTuple):
    """An input that gets, in the next step, what `present` holds in this one."""

    name: str
    present: str
    shape: tuple[int, ...]  # For one sample, before the first step.
    dtype: Any


@dataclass(frozen=True)
class Layout:
    tokens: Mapping[str, Input]  # By role: "ids", and any of "mask", "positions" and "types".
    pasts: tuple[Past, ...]
    logits: Output
    hidden: str  # The logits of a position follow from this value at that position alone.
    context: int | None  # The most tokens that its tables have positions for.

    def token_inputs(self, ids: np.ndarray, mask: np.ndarray, starts: Any) -> dict[str, np.ndarray]:
        """The inputs but the cache, for `ids` that follow `starts` tokens in each row."""
        positions = np.reshape(starts, (-1, 1)) + np.arange(ids.shape[1])
        arrays = {"ids": ids, "mask": mask, "positions": positions, "types": np.zeros_like(ids)}
        return {name: arrays[role].astype(type_.dtype or "int64") for role, (name, type_) in self.tokens.items()}

    def whole_inputs(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """All inputs for texts from their start. Padding at the end needs no mask, since no token sees a later one."""
        empty = {past.name: np.zeros((len(ids), *past.shape), past.dtype) for past in self.pasts}
        return self.token_inputs(ids, np.ones_like(ids), np.zeros(len(ids), int)) | empty

    def head_of(self, program: Program) -> Program:
        """From `hidden` to the logits."""
        ops = tuple(op for op in program.ops if self.hidden not in op.outputs)
        outputs = (Output("logits", self.logits.value),)
        return prune(Program((Input(self.hidden, TensorType()),), program.params, ops, outputs))


def has_cache(program: Program) -> bool:
    takes_tokens = any(not is_inexact(type_.dtype or "float32") for _, type_ in program.inputs)
    return takes_tokens and any(map(_may_be_past, program.inputs)) and bool(_presents(program))


def layout_of(program: Program) -> Layout:
    presents = _presents(program)
    others = [item for item in program.inputs if item.name not in presents]
    try:
        tokens = inputs_by_role(others)
    except GraphrtError:
        raise GraphrtError(
            f"The model is no decoder that graphrt can drive. It takes {_listed(others)}, and a decoder takes only the "
            "ids, mask and positions of tokens, and a cache that it gives back. Export it for text generation, "
            "as one graph without a branch for the first step."
        ) from None
    if isinstance(length := (tokens["ids"].type.shape or (None, None))[1], int):
        raise GraphrtError(f"The model takes exactly {length} tokens at once. Export it with a dynamic length.")
    results = [item for item in program.outputs if item.value not in presents.values()]
    results = [item for item in results if len(item.type.shape or "BTV") == 3]
    if len(results := [item for item in results if "logits" in item.name] or results) != 1:
        raise GraphrtError(
            f"A language model has one output of logits, [batch, tokens, words], and this one has {len(results)}. "
            "Export it for text generation."
        )
    pasts = tuple(_past(program, item, presents[item.name]) for item in program.inputs if item.name in presents)
    return Layout(tokens, pasts, results[0], _hidden(program, results[0].value), _context(program, tokens))


def _may_be_past(item: Input) -> bool:
    return len(item.type.shape or ()) > 2 and is_inexact(item.type.dtype or "int64")


def _presents(program: Program) -> dict[str, str]:
    """For each input of the cache, the one output that has its elements, and those of no other."""
    sources = {item.name: {item.name} for item in program.inputs if _may_be_past(item)}
    for op in program.ops:
        if not sources.keys().isdisjoint(op.inputs):
            places = [0] if op.kind == "extend_cache" or SIGNATURES[op.kind].casts else moved(op)
            if found := {name for at in places for name in sources.get(op.inputs[at], ())}:
                sources |= dict.fromkeys(filter(None, op.outputs), found)
    return {min(found): item.value for item in program.outputs if len(found := sources.get(item.value, set())) == 1}


def _past(program: Program, item: Input, present: str) -> Past:
    """Steps count along the dim before the last. Other dims that the file leaves open follow from the new keys."""
    shape = list((item.type.shape or ())[1:])
    shape[-2] = shape[-2] if isinstance(shape[-2], int) else 0
    if not all(isinstance(size, int) for size in shape):
        maker = next((op for op in program.ops if present in op.outputs and op.inputs), None)
        new = maker and infer(program).facts[maker.inputs[1 if maker.kind == "extend_cache" else -1]]
        shape = [size if isinstance(size, int) or not new else new.dim(at) for at, size in enumerate(shape, 1)]
    if not all(isinstance(size, int) for size in shape):
        raise GraphrtError(f"The cache {_listed([item])} has open dims besides the batch and the time. Declare them.")
    return Past(item.name, present, tuple(shape), DTYPES[item.type.dtype or "float32"])  # type: ignore[arg-type]


def _hidden(program: Program, logits: str) -> str:
    """Go back over the last product, to the first value that is all that the rest depends on."""
    varying = {item.name for item in program.inputs}
    for op in program.ops:
        if not varying.isdisjoint(op.inputs):
            varying.update(filter(None, op.outputs))
    needed, products = {logits}, 0
    for op in reversed(program.ops):
        if needed.isdisjoint(op.outputs):
            continue
        signature = SIGNATURES[op.kind]
        if (products := products + signature.product) > 1 or signature.reshapes or not signature.is_pure:
            break
        needed = needed.difference(op.outputs) | varying.intersection(op.inputs)
        if products and len(needed) == 1:
            maker = next((other for other in program.ops if not needed.isdisjoint(other.outputs)), None)
            if maker and not SIGNATURES[maker.kind].quantized:
                return needed.pop()
    return logits


def _context(program: Program, tokens: Mapping[str, Input]) -> int | None:
    rows = {name: type_.shape[0] for name, type_, _ in program.params if type_.shape}
    positions = tokens["positions"].name if "positions" in tokens else None
    tables = [op.inputs[1] for op in program.ops if op.kind == "rotary_embedding" and any(op.inputs[3:])]
    tables += [op.inputs[0] for op in program.ops if op.kind == "gather" and op.inputs[1] == positions]
    return min((size for size in map(rows.get, tables) if isinstance(size, int)), default=None)


def _listed(inputs: list[Input]) -> str:
    return ", ".join(f"{name!r} ({type_})" for name, type_ in inputs[:6]) + ", ..." * (len(inputs) > 6)
