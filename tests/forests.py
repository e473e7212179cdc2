"""Random tables for the `tree_ensemble` op, and a plain walk through them."""

import operator

import numpy as np

TESTS = [operator.le, operator.lt, operator.ge, operator.gt, operator.eq, operator.ne]
EDGES = [-np.inf, -1, -0.0, 0, 0.5, 1, np.nextafter(np.float32(1), np.float32(2)), np.inf, np.nan]


def edgy(rng, *shape):
    """Numbers that often equal each other, or lie at the ends of the order."""
    return np.where(rng.random(shape) < 0.6, rng.choice(EDGES, shape), rng.normal(size=shape)).astype(np.float32)


def random_forest(rng, trees, features, targets, width, dtype=np.float32):
    """Branches may share nodes and leaves, and a tree may be just a leaf."""
    nodes = leaves = 6 * trees
    later = np.arange(nodes)[:, None] + rng.integers(1, 4, (nodes, 2))
    goes_on = (later < nodes) & (rng.random((nodes, 2)) < 0.5)
    return {
        "roots": np.int32(rng.integers(-2, nodes, trees)),
        "features": np.int32(rng.integers(0, features, nodes)),
        "tests": np.uint8(rng.integers(0, len(TESTS), nodes)),
        "thresholds": edgy(rng, nodes).astype(dtype),
        "missing": rng.random(nodes) < 0.5,
        "children": np.int32(np.where(goes_on, later, ~rng.integers(0, leaves, (nodes, 2)))),
        "leaves": rng.normal(size=(leaves, width)).astype(dtype),
        "columns": np.int32(rng.integers(0, targets - width + 1, leaves)),
        "bias": rng.normal(size=targets).astype(dtype),
    }


def walk(x, forest, aggregate="sum"):
    y = np.tile(forest["bias"].astype(float), (len(x), 1))
    combine = {"sum": sum, "mean": lambda found: sum(found) / len(forest["roots"]), "min": min, "max": max}[aggregate]
    for row, totals in zip(x, y, strict=True):
        found = {}
        for place in forest["roots"]:
            while place >= 0:
                value = row[forest["features"][place]]
                passes = TESTS[forest["tests"][place]](value, forest["thresholds"][place])
                place = forest["children"][place, 0 if passes or (np.isnan(value) and forest["missing"][place]) else 1]
            for column, weight in enumerate(forest["leaves"][~place], forest["columns"][~place]):
                found.setdefault(column, []).append(float(weight))
        for column, weights in found.items():
            totals[column] += combine(weights)
    return y
