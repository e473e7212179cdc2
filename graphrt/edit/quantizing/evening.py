"""Even out an activation's channels, which share one scale, by factors that the weights on both sides take over."""

from collections.abc import Mapping, MutableMapping, Sequence

import numpy as np

from graphrt.edit.graph import ModelGraph
from graphrt.edit.quantizing.calibration import Channels, Place
from graphrt.edit.quantizing.weights import Weight

_POWERS = (0.25, 0.5, 0.75)  # Of each channel's range. The rest of it is room for inputs that the samples did not have.
_WIDEST = 64  # No channel counts as narrower than the widest by more.
_LEAST_COUNT = 256  # Of a channel's elements in the samples. Fewer do not show its range.
_WORTHWHILE = 0.8  # Of the noise without factors.
_SCALE_FREE = ("identity", "relu", "leaky_relu", "add")  # With pools: f(c x) = c f(x) for each channel's c > 0.


def factors_for(readers: Sequence[tuple[Weight, Channels]]) -> np.ndarray | None:
    """What to divide the channels by that these layers read, if that lessens the noise of both roundings."""
    widths = np.max([np.maximum(-seen.low, seen.high) for _, seen in readers], 0)
    if not widths.any() or min(seen.count for _, seen in readers) < _LEAST_COUNT:
        return None
    widths = np.maximum(widths / widths.max(), 1 / _WIDEST)
    choices = [np.ones_like(widths), *(widths**power for power in _POWERS)]
    noises = np.sum([_noises(weight, seen, choices) for weight, seen in readers], 0)
    best = int(noises.argmin())
    return choices[best].astype(np.float32) if noises[best] < _WORTHWHILE * noises[0] else None


def with_inputs_scaled(weight: Weight, factors: np.ndarray) -> np.ndarray:
    rows = weight.rows(weight.array)
    return weight.from_rows(rows * factors.reshape(len(rows), 1, -1, 1))


def _noises(weight: Weight, seen: Channels, choices: Sequence[np.ndarray]) -> list[float]:
    """For each choice of factors, the share of the layer's results that the rounding of its two operands would be."""
    rows = weight.rows(weight.array)
    peaks, energies = np.abs(rows).max(-1), np.square(rows, dtype=np.float64).sum((1, 3))
    squares = seen.squares.reshape(energies.shape) / max(seen.count, 1)
    noises = []
    for factors in choices:
        step, grouped = ((seen.high / factors).max() - (seen.low / factors).min()) / 255, factors.reshape(len(rows), -1)
        steps = np.square((peaks * grouped[:, None]).max(-1) / 100, dtype=np.float64).sum(1)
        noise = step**2 * (energies * grouped**2).sum() + steps @ (squares / grouped**2).sum(1) * rows.shape[-1]
        noises.append(noise / max((energies * squares).sum(), 1e-300))
    return noises


def even_out(g: ModelGraph, weights: Sequence[Weight], seen: MutableMapping[Place, Channels], wanted: set[str]) -> None:
    """Do that between convolutions, around those that have a weight in `wanted`. The model's meaning stays."""
    layers = {
        layer.name: weight
        for weight in weights
        if (layer := weight.layer) and layer.is_conv and layer.bias and len(g.readers[weight.name]) == 1
        if weight.name in g.arrays
    }
    done: set[str] = set()
    for name in layers:
        if name in done:
            continue
        values, sources, readers, is_closed = _between(g, name, layers)
        done |= values
        if not is_closed or wanted.isdisjoint(weight.name for weight in readers):
            continue
        if len({len(weight.array) for weight in sources}) > 1 or any((w.layers[0].x, 1) not in seen for w in readers):
            continue
        if (factors := factors_for([(weight, seen[weight.layers[0].x, 1]) for weight in readers])) is None:
            continue
        for weight in sources:
            bias = weight.layers[0].bias
            g.overwrite(bias, g.data(bias) / factors, trainable=True)
            weight.array = weight.array / factors.reshape(-1, *[1] * (weight.array.ndim - 1))
        for weight in readers:
            weight.array = with_inputs_scaled(weight, factors)
        for weight in (*sources, *readers):
            g.overwrite(weight.name, weight.array, trainable=True)
        seen.update({(value, 1): seen[value, 1] / factors for value in values if (value, 1) in seen})


def _between(
    g: ModelGraph, first: str, layers: Mapping[str, Weight]
) -> tuple[set[str], list[Weight], list[Weight], bool]:
    """The values that must share factors with `first`, the layers around them, and whether nothing else meets them."""
    values, pending, sources, readers, is_closed = set[str](), [first], [], [], True
    while pending:
        if (name := pending.pop()) in values:
            continue
        values.add(name)
        maker = g.producers.get(name)
        sources += [layers[name]] if name in layers else []
        is_closed &= maker is not None and name not in g.fixed
        reading = [node for node in g.readers[name] if node is g.end or name in node.data_inputs()]
        for node in reading + ([maker] if maker and name not in layers else []):
            is_plain = node.attrs.get("layout", "nchw") == "nchw" and node.attrs.get("axis", -1) == -1
            if node is not maker and node is not g.end and node.outputs[0] in layers:
                readers.append(layers[node.outputs[0]])
            elif (node.kind in _SCALE_FREE or node.signature.pools) and is_plain and len(node.outputs) == 1:
                pending += [*node.data_inputs(), *node.outputs]
            else:
                is_closed = False
    return values, sources, readers, is_closed and len({g.rank(name) for name in values}) == 1
