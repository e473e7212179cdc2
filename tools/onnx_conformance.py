"""Run the node cases of ONNX's standard test suite through graphrt's backend: `make conformance`.

A case passes, is refused with a GraphrtError, or differs. The run fails unless the cases that do not pass are exactly
those that onnx_known_failures.txt lists, each in the way that it says.
"""

import argparse
import multiprocessing
import os
import re
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import graphrt
from graphrt import onnx_backend

KNOWN_FAILURES = Path(__file__).with_name("onnx_known_failures.txt")


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):  # Some cases overflow on purpose.
        return {case.name: case for case in load_model_tests(kind="node")}


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def outcome(name):
    """("passes", "refused", "differs" or "crashes", the message). The comparison is the standard runner's own."""
    case = cases()[name]
    try:
        prepared = onnx_backend.prepare(case.model)
        for inputs, expected in case.data_sets:
            outputs = prepared.run(list(map(as_array, inputs)))
            Runner.assert_similar_outputs(list(map(as_array, expected)), outputs, case.rtol, case.atol)
    except Exception as error:
        kind = {graphrt.GraphrtError: "refused", AssertionError: "differs"}
        return next((kind[type_] for type_ in kind if isinstance(error, type_)), "crashes"), " ".join(
            str(error).split()
        )
    return "passes", ""


def known_failures():
    """Case name -> (outcome, text that the message holds). A heading, `outcome "text": reason`, precedes its cases."""
    listed, heading = {}, None
    for line in KNOWN_FAILURES.read_text().splitlines():
        if match := re.match(r'(refused|differs)(?: "(.*?)")?: ', line):
            heading = match[1], match[2] or ""
        elif line.startswith(" "):
            listed |= dict.fromkeys(line.split(), heading)
    return listed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="run only the cases whose name matches")
    parser.add_argument("-j", type=int, default=2, metavar="N", help="processes")
    args = parser.parse_args()
    os.environ["GRAPHRT_CACHE"] = "off"
    names, listed = [name for name in cases() if re.search(args.k, name)], known_failures()
    counts, surprises = Counter(), 0
    with ProcessPoolExecutor(args.j, multiprocessing.get_context("spawn")) as pool:
        for name, (kind, message) in zip(names, pool.map(outcome, names, chunksize=8), strict=True):
            expected, text = listed.get(name, ("passes", ""))
            counts[kind] += 1
            if kind != expected or text not in message:
                surprises += 1
                print(f"{name} {kind}, against the list: {message[:400]}", flush=True)
    summary = ", ".join(f"{kind}: {count:,}" for kind, count in counts.most_common())
    print(f"onnx {onnx.__version__}, {len(names):,} cases. {summary}. Not as listed: {surprises}.")
    return 1 if surprises or not names else 0


if __name__ == "__main__":
    sys.exit(main())
