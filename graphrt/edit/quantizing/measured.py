"""The roundings that samples allow, and each one's effect on the outputs."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from graphrt.edit.graph import ModelGraph
from graphrt.edit.quantizing import regions
from graphrt.edit.quantizing.blocks import Blocks, in_blocks
from graphrt.edit.quantizing.calibration import observed
from graphrt.edit.quantizing.codes import Scaled, Steps, in_bytes, in_halves, scales_without_saturation, symmetric
from graphrt.edit.quantizing.errors import Reference
from graphrt.edit.quantizing.evening import even_out, factors_for, with_inputs_scaled
from graphrt.edit.quantizing.stages import Change, Stages, Values
from graphrt.edit.quantizing.weights import Weight
from graphrt.edit.quantizing.writing import Choice, Integer

_MOST_TRIAL_WORK = 6e11  # Multiply-adds for the ranking. Beyond it, neighbouring layers share a trial.
_MOST_TRIAL_PIECES = 2
_MOST_ELEMENTS = 2**26  # Of a 4-bit layer's inputs, which are in memory together. Beyond it, samples are passed over.
_COST_OF_SIZE = 8  # To give up a share of the weights is as bad as to give up so many shares of the integer work.


class Rounding(NamedTuple):
    """One thing that can be given up. Without its `weight` rounded, a layer has neither of the others."""

    weight: Weight
    what: Literal["weight", "blocks", "input"]


class Measured:
    """`g` is evened out in place, and `model` is the float model after that."""

    def __init__(
        self, g: ModelGraph, weights: Sequence[Weight], chosen: Sequence[Weight], kind: str, pieces: Sequence[Values],
        watched: Sequence[str],
    ) -> None:  # fmt: skip
        self._g, self._weights, self._kind, self._pieces, self._watched = g, weights, kind, pieces, watched
        layers = [layer for weight in weights for layer in weight.layers]
        results = [layer.activated for layer in layers if layer.is_conv] + list(regions.joins(g, weights))
        places = [(layer.x, layer.channels) for layer in layers] + [(name, 1) for name in results]
        self._seen = observed(self._stages, places, pieces)
        able = regions.can_be_integer(g, weights, self._seen) if kind == "int8" else []
        self.able = [weight for weight in able if weight in chosen]
        self._paying = regions.paying(g, self.able, self._seen)[0]
        if any(weight.layers[0].is_conv for weight in self._paying):
            even_out(g, weights, self._seen, {weight.name for weight in self._paying})
            del self._stages
        self.model = g.to_model()
        self._blocks = self._in_blocks([weight for weight in chosen if kind == "int4" and weight.is_matrix])
        self.roundings = [Rounding(weight, "weight") for weight in chosen]
        self.roundings += [Rounding(weight, "blocks") for weight in self._blocks]
        self.roundings += [Rounding(weight, "input") for weight in self._paying]
        self._narrow: dict[Weight, Scaled] = {}

    def choice(self, roundings: Collection[Rounding]) -> Choice:
        roundings = set(roundings)
        rounded = [item.weight for item in self.roundings if item.what == "weight" and item in roundings]
        wanted = [weight for weight in rounded if (weight, "input") in roundings]
        integer, between = regions.paying(self._g, wanted, self._seen)
        choice = Choice(between=between)
        for weight in rounded:
            what = "input" if weight in integer else "blocks" if (weight, "blocks") in roundings else "weight"
            choice.forms[weight] = form = self._form(weight, what)
            choice.biases |= self._bias(weight, form)
        results = [weight.layers[0].activated for weight in integer if weight.layers[0].is_conv]
        choice.steps = {name: self._steps(name) for names in (results, *between.values()) for name in names}
        return choice

    def ranked(self, pieces: Sequence[Values]) -> list[tuple[Rounding, float]]:
        """Each rounding with the squared error that it alone gives, from the one that is best given up.

        A trial starts at the rounding's layer, with the values that the float model has there.
        """
        trials = [item for item in self.roundings if item.what != "weight" or item.weight not in self._blocks]
        works = {weight: regions.work_of(weight, self._seen) for weight in self._weights}
        trial_work = max(sum(works.values()) / max(len(self._pieces), 1) / 2, 1)
        affordable = _MOST_TRIAL_WORK / trial_work / len(trials)
        pieces = pieces[:: -(-len(pieces) // int(np.clip(affordable, 1, _MOST_TRIAL_PIECES)))]
        harms = self._harms(trials, pieces, math.ceil(1 / affordable))
        for weight in self._blocks:  # Steps that are 16 times finer.
            harms[Rounding(weight, "weight")] = harms[Rounding(weight, "blocks")] / 256
        for weight in self._paying:
            both = harms[Rounding(weight, "input")]
            harms[Rounding(weight, "input")] = max(both - harms[Rounding(weight, "weight")], both / 4)
        size, work = sum(weight.array.size for weight in self._weights), max(sum(works.values()), 1)

        def gain(item: Rounding) -> float:
            share = item.weight.array.size / size
            return {"weight": _COST_OF_SIZE * share, "blocks": share, "input": works[item.weight] / work}[item.what]

        return sorted(harms.items(), key=lambda pair: -pair[1] / (gain(pair[0]) + 1e-12))

    def _harms(self, trials: Sequence[Rounding], pieces: Sequence[Values], together: int) -> dict[Rounding, float]:
        stages, harms = self._stages, dict[Rounding, float]()
        first = {name: index for index in reversed(range(len(stages))) for name in stages.reads(index)}
        starting = defaultdict(list)
        for what in ("weight", "blocks", "input"):
            alike = sorted((x for x in trials if x.what == what), key=lambda x: first.get(x.weight.name, len(stages)))
            for start in range(0, len(alike), together):
                starting[first.get(alike[start].weight.name, len(stages))].append(alike[start : start + together])
        reference = Reference(stages.finish(0, pieces, Change()), self._watched)
        for index, values in stages.sweep(pieces):
            for group in starting[index]:
                error = min(reference.error(stages.finish(index, values, self._change(group))), 1e6)
                harms |= dict.fromkeys(group, error**2 / len(group))
        return harms

    def _change(self, group: Sequence[Rounding]) -> Change:
        change = Change()
        for weight, what in group:
            form = self._form(weight, what)
            change.arrays |= {weight.name: _restored(weight, form)} | self._bias(weight, form)
            if isinstance(form, Integer):
                (layer,) = weight.layers
                change.operands[weight.name] = layer.x, _rounder(form)
                if layer.is_conv:
                    change.results[layer.activated] = self._steps(layer.activated).rounded
        return change

    @cached_property
    def _stages(self) -> Stages:
        return Stages(self._g, self._weights, self._watched)

    def _form(self, weight: Weight, what: str) -> Scaled | Blocks | Integer:
        if what != "weight":
            return self._blocks[weight] if what == "blocks" else self._integers[weight]
        if weight not in self._narrow:
            self._narrow[weight] = (in_halves if self._kind == "float16" else in_bytes)(weight)[0]
        return self._narrow[weight]

    def _steps(self, name: str) -> Steps:
        return Steps.covering(self._seen[name, 1].low.min(), self._seen[name, 1].high.max())

    def _bias(self, weight: Weight, form: Scaled | Blocks | Integer) -> dict[str, np.ndarray]:
        """The bias that makes up for the mean error of the layer's results."""
        layer = weight.layer
        if not (layer and layer.bias and (seen := self._seen.get((layer.x, layer.channels)))):
            return {}
        errors = weight.rows(weight.array - _restored(weight, form)).sum(-1)
        shift = errors @ seen.mean.reshape(len(errors), -1, 1)
        return {layer.bias: (self._g.data(layer.bias) + shift.ravel()).astype(np.float32)}

    @cached_property
    def _integers(self) -> dict[Weight, Integer]:
        """Products that read the same value share its codes."""
        siblings, found = defaultdict(list), dict[Weight, Integer]()
        for weight in self._paying:
            siblings[weight.layers[0].x, weight.layers[0].channels].append(weight)
        for place, weights in siblings.items():
            seen = self._seen[place]
            factors = None if place[1] == 1 else factors_for([(weight, seen) for weight in weights])
            seen = seen if factors is None else seen / factors
            steps = Steps.covering(seen.low.min(), seen.high.max())
            found |= {weight: self._integer(weight, steps, factors) for weight in weights}
        return found

    def _integer(self, weight: Weight, steps: Steps, factors: np.ndarray | None) -> Integer:
        (layer,), array = weight.layers, weight.array if factors is None else with_inputs_scaled(weight, factors)
        rows = weight.rows(array)
        rows = rows.reshape(-1, *rows.shape[2:])
        least = 0.0 if weight.is_depthwise else scales_without_saturation(rows.swapaxes(1, 2).reshape(len(rows), -1))
        if layer.is_conv:  # The scale of the sums must be coarse enough for int32 to hold the bias.
            least = np.maximum(least, np.abs(self._g.data(layer.bias)) / steps.scale / 2**29)
        codes, (scales,) = symmetric(rows, (1, 2), np.reshape(least, (-1, 1, 1)))
        codes = codes.reshape(array.shape) if layer.is_conv else np.ascontiguousarray(codes[..., 0].T)
        return Integer(codes, scales.ravel(), steps, factors)

    def _in_blocks(self, weights: Sequence[Weight]) -> dict[Weight, Blocks]:
        named, found = {weight.name: weight for weight in weights}, {}
        largest = max((seen.size for seen in self._seen.values()), default=0)
        pieces = self._pieces[:: largest // _MOST_ELEMENTS + 1] if weights else []
        for index, values in self._stages.sweep(pieces) if pieces else ():
            for name in self._stages.reads(index) if index < len(self._stages) else ():
                if (weight := named.get(name)) and weight not in found and (x := weight.layers[0].x) in values[0]:
                    inputs = np.concatenate([item[x].reshape(-1, item[x].shape[-1]) for item in values])
                    found[weight] = in_blocks(weight.rows(weight.array)[0, ..., 0], inputs.T @ inputs)
        return {weight: found.get(weight) or in_blocks(weight.rows(weight.array)[0, ..., 0]) for weight in weights}


def _restored(weight: Weight, form: Scaled | Blocks | Integer) -> np.ndarray:
    """The floats that the form stands for, in the weight's shape."""
    if isinstance(form, Scaled):
        return form.restored()
    if isinstance(form, Blocks):
        return weight.from_rows(form.restored())
    rows = form.codes.reshape(len(form.scales), -1) if weight.layers[0].is_conv else form.codes.T
    rows = rows * form.scales[:, None]
    return weight.from_rows(rows if form.factors is None else rows / form.factors)


def _rounder(form: Integer) -> Callable[[np.ndarray], np.ndarray]:
    steps, factors = form.steps, form.factors
    return steps.rounded if factors is None else lambda x: steps.rounded(x / factors) * factors
