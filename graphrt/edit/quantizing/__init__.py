"""Store a model's weights in fewer bits, and multiply in integers where samples show that this does little harm."""

import math
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any, Literal

import numpy as np

from graphrt.edit.graph import ModelGraph, require_model
from graphrt.edit.names import nearest
from graphrt.edit.quantizing import blocks, codes
from graphrt.edit.quantizing.calibration import checked_pieces, split
from graphrt.edit.quantizing.errors import Reference, watched_values
from graphrt.edit.quantizing.folding import with_folded_convolutions
from graphrt.edit.quantizing.measured import Measured
from graphrt.edit.quantizing.report import Report
from graphrt.edit.quantizing.search import Search
from graphrt.edit.quantizing.stages import Values
from graphrt.edit.quantizing.weights import Weight, before_a_logarithm, weights_of
from graphrt.edit.quantizing.writing import Choice, Integer, written
from graphrt.edit.schemes import scheme_of
from graphrt.errors import GraphrtError
from graphrt.model import Model

MAX_DROP = 0.01
MAX_ERRORS = {"int8": 0.1, "int4": 0.3, "float16": 0.1}
"""The bound on the outputs' error, where there is no figure."""
_ERROR_AT_MAX_DROP = 0.2  # A figure from few or easy samples hides harm, so the search starts where the error is this.
_STEPS_BACK = 3  # Only by the error. A figure is noisy, so going back by it would pick a lucky model.

Stay = Callable[[Weight, str], None]


def quantize(
    model: Model,
    kind: str = "int8",
    calibration: Iterable[Any] | None = None,
    *,
    held_out: Iterable[Any] | None = None,
    score: Callable[[Model], float] | None = None,
    better: Literal["higher", "lower"] = "higher",
    max_drop: float | None = None,
    keep: str | Iterable[str] = (),
    report: Callable[[Report], object] | None = None,
) -> Model:
    """A model whose matrices, kernels and tables are "int8", "int4" or "float16". `keep` names layers to leave alone.

    Without `calibration`, a few batches of typical inputs, only weights are rounded, each if its own error is small.
    With it, int8 layers multiply in integers too, and the most harmful roundings are given up until the model is
    within `max_drop`: of the figure that `score` gives, or else of the outputs' error on `held_out`, by default a
    quarter of the samples. A figure that is `better` "lower" may rise by that share. `report` gets what was measured.
    """
    _check(require_model(model), kind, calibration is not None, score, better, max_drop)
    pieces = None if calibration is None else checked_pieces(model.program, calibration, "calibration")
    checks = [] if held_out is None else checked_pieces(model.program, held_out, "held_out")
    if pieces and not checks:
        pieces, checks = split(pieces)
    g, found = ModelGraph(model if pieces is None else with_folded_convolutions(model)), Report(kind)

    def stay(weight: Weight, why: str) -> None:
        found.stayed.setdefault(why, []).append(weight.label)

    weights = weights_of(g)
    chosen = _not_kept(g, weights, [keep] if isinstance(keep, str) else list(keep), stay)
    if pieces is None:
        small = written(model, _safe_choice(g, weights, chosen, kind, stay))
    else:
        watched = watched_values(g, weights)
        search = Search(measured := Measured(g, weights, chosen, kind, pieces, watched), checks)
        found.bound = max_drop if max_drop is not None else MAX_DROP if score else MAX_ERRORS[kind]
        _search(search, model, watched, checks, score, better, found)
        small = search.model
        _note_what_stayed(search, measured, stay)
        found.integer_layers = sum(isinstance(form, Integer) for form in search.choice.forms.values())
    if report:
        before, after = (sum(array.nbytes for array in item.params.values()) for item in (model, small))
        found.sizes, found.layers = (before, after), len(weights)
        if checks:
            found.compare(model, small, checks[0], "held-out samples")
        report(found)
    return small


def _check(model: Model, kind: Any, has_samples: bool, score: Any, better: Any, max_drop: Any) -> None:
    if not isinstance(kind, str) or kind not in MAX_ERRORS:
        raise GraphrtError(f"A model is quantised to 'int8', 'int4' or 'float16', not to {kind!r}.")
    if not has_samples and (score is not None or max_drop is not None):
        raise GraphrtError("`score` and `max_drop` steer a search, which needs samples. Give `calibration` too.")
    if (score is not None and not callable(score)) or better not in ("higher", "lower"):
        raise GraphrtError("`score` must be a function from a Model to a figure, and `better` 'higher' or 'lower'.")
    if max_drop is not None and not (isinstance(max_drop, Real) and 0 <= float(max_drop) < math.inf):
        raise GraphrtError(f"`max_drop` must be a number from 0 up, such as 0.01, but is {max_drop!r}.")
    if scheme := scheme_of(model.program):
        raise GraphrtError(f"The model is quantised already ({scheme}). Dequantize it first.")


def _not_kept(g: ModelGraph, weights: Sequence[Weight], patterns: Sequence[str], stay: Stay) -> list[Weight]:
    """A pattern may match any part of the name of a layer, of its result or of its weight."""
    if not weights:
        dtypes = sorted({str(param.type.dtype) for param in g.program.params})
        raise GraphrtError(
            "There is nothing to quantise: no product, convolution, recurrent layer or lookup has stored float32 "
            f"weights. The model has {'weights of ' + ' and '.join(dtypes) if dtypes else 'no weights'}."
        )
    names = {w: [g.root(w.name), *(name for node in w.uses for name in (node.origin, *node.outputs))] for w in weights}
    kept = set[Weight]()
    for pattern in map(str, patterns):
        matches = {w for w in weights if any(pattern in n or fnmatchcase(n, f"*{pattern}*") for n in names[w] if n)}
        if not matches:
            known = (name for own in names.values() for name in own if name)
            raise GraphrtError(f"No layer matches {pattern!r}, so it cannot be kept. {nearest(pattern, known)}")
        kept |= matches
    chosen = []
    for weight in weights:
        if weight in kept:
            stay(weight, "float32, as asked")
        elif not np.isfinite(weight.array).all():
            stay(weight, "float32, since their weights are not all finite")
        else:
            chosen.append(weight)
    if not chosen:
        raise GraphrtError("There is nothing to quantise: every layer is kept, or has weights that are not finite.")
    return chosen


def _safe_choice(g: ModelGraph, weights: list[Weight], chosen: Sequence[Weight], kind: str, stay: Stay) -> Choice:
    choice, front_end = Choice(), before_a_logarithm(g, weights)
    for weight in chosen:
        if weight.name in front_end:
            stay(weight, "float32, since a logarithm follows")
            continue
        if weight.is_depthwise and kind != "float16":  # A small part of a model's size, and a large one of its error.
            stay(weight, "float32, since they are depthwise")
            continue
        if wants_blocks := kind == "int4" and weight.is_matrix:
            packed = blocks.in_blocks(weight.rows(weight.array)[0, ..., 0])
            if codes.own_error(weight, weight.from_rows(packed.restored())) <= blocks.SAFE_ERROR:
                choice.forms[weight] = packed
                continue
        form, error = codes.in_halves(weight) if kind == "float16" else codes.in_bytes(weight)
        if error <= codes.SAFE_ERROR:
            choice.forms[weight] = form
        if error > codes.SAFE_ERROR or wants_blocks:
            stay(weight, f"{'int8' if weight in choice.forms else 'float32'}, since their own error is large")
    if not choice.forms:
        raise GraphrtError(
            "No weight can be rounded safely for every input. Give samples, so that the effect can be measured."
        )
    return choice


def _search(
    search: Search,
    model: Model,
    watched: Sequence[str],
    checks: Sequence[Values],
    score: Callable[[Model], float] | None,
    better: str,
    found: Report,
) -> None:
    reference, bound = Reference.of(model, checks, watched), max(found.bound or 0, 1e-30)

    errors: dict[int, float] = {}

    def error_of(small: Model) -> float:
        if search.given_up not in errors:
            errors[search.given_up] = reference.error_of(small, checks)
        return errors[search.given_up]

    def error_over(limit: float) -> Callable[[Model], float]:
        return lambda small: (error_of(small) / limit) ** 2

    if score is None:
        is_met = search.meets(error_over(bound), _STEPS_BACK)
        last = f"the outputs' error is {error_of(search.model):.2g}"
    else:
        before = float(score(model))
        if not math.isfinite(before):
            raise GraphrtError(f"The float model's figure is {before}, so no drop can be measured. Check the data.")

        def drop_over_bound(small: Model) -> float:
            found.figures = before, (after := float(score(small)))
            drop = before - after if better == "higher" else (after - before) / max(abs(before), 1e-30)
            return (drop - 1e-9) / bound

        start = _ERROR_AT_MAX_DROP * math.sqrt(max(bound, MAX_DROP) / MAX_DROP)
        if not search.meets(error_over(start), _STEPS_BACK):
            search.give_up(0)
        is_met = search.meets(drop_over_bound)
        last = f"the figure goes from {before:.4g} to {(found.figures or (0, 0))[1]:.4g}"
    if is_met:
        found.error = error_of(search.model)
        return
    raise GraphrtError(
        f"No choice of roundings is within {found.bound:g}: with only the least harmful one, {last}. "
        "Allow more with --max-drop (`max_drop` in Python), try float16, or keep the float model."
    )


def _note_what_stayed(search: Search, measured: Measured, stay: Stay) -> None:
    for weight, what in measured.roundings:
        if weight not in search.choice.forms:
            if what == "weight":
                stay(weight, "float32, since rounding their weights does most harm")
        elif (weight, what) not in search.roundings and what == "blocks":
            stay(weight, "int8, since 4 bits do most harm there")
        elif (weight, what) not in search.roundings:
            stay(weight, "float arithmetic, since rounding their activations does most harm")
    for weight in measured.able:
        is_wanted = (weight, "input") in search.roundings or (weight, "input") not in measured.roundings
        if is_wanted and isinstance(search.choice.forms.get(weight), codes.Scaled):
            stay(weight, "float arithmetic, since integers would be no faster")
