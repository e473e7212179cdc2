"""Run the node cases of ONNX's standard test suite through graphrt's backend.

A case passes, is refused with a GraphrtError, or differs. The run fails unless the cases that do not pass are exactly
those that known_failures.txt lists, each in the way that it says.
"""

import argparse
import copy
import ctypes
import multiprocessing
import os
import re
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import graphrt
from graphrt import onnx_backend

KNOWN_FAILURES = Path(__file__).with_name("known_failures.txt")


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):  # Some cases overflow on purpose.
        return {case.name: case for case in load_model_tests(kind="node")}


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def compare(expected, outputs, case):
    """The standard runner's own comparison. It cannot take a scalar inside a sequence, so sequences are opened here."""
    assert len(outputs) == len(expected), f"{len(outputs)} values, but {len(expected)} are expected"
    for want, got in zip(map(as_array, expected), outputs, strict=True):
        assert isinstance(got, list) == isinstance(want, list), "a sequence and a tensor"
        if isinstance(want, list):
            compare(want, got, case)
        else:
            Runner.assert_similar_outputs([want], [got], case.rtol, case.atol)


def outcome(name, executor):
    """("passes", "refused", "differs" or "crashes", the message)."""
    case = cases()[name]
    try:
        prepared = onnx_backend.prepare(case.model, executor=executor)
        for inputs, expected in case.data_sets:
            compare(expected, prepared.run(list(map(as_array, inputs))), case)
    except graphrt.GraphrtError as error:
        return "refused", str(error)
    except Exception as error:
        return "differs" if isinstance(error, AssertionError) else "crashes", " ".join(str(error).split())
    return "passes", ""


def onnxruntime_outputs(model, inputs):
    """Its Python API takes no narrow types from NumPy, so those go in as initializers and come out as bytes."""
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    model, feed = copy.deepcopy(model), {}
    for item, value in zip(model.graph.input, map(as_array, inputs), strict=True):
        if is_narrow(item):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), item.name))
        else:
            feed[item.name] = np.asarray(value) if isinstance(value, np.generic) else value
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    if not any(map(is_narrow, model.graph.output)):
        return session.run(None, feed)
    values = session.run_with_ort_values(
        None, {k: onnxruntime.OrtValue.ortvalue_from_numpy(x) for k, x in feed.items()}
    )
    raw = [ctypes.string_at(x.data_ptr(), x.tensor_size_in_bytes()) for x in values]
    return [
        as_array(onnx.TensorProto(data_type=x.element_type(), dims=x.shape(), raw_data=data))
        for x, data in zip(values, raw, strict=True)
    ]


def is_narrow(value):
    return value.type.tensor_type.elem_type >= onnx.TensorProto.BFLOAT16


def passes_in_onnxruntime(case):
    try:
        for inputs, expected in case.data_sets:
            compare(expected, onnxruntime_outputs(case.model, inputs), case)
    except Exception:
        return False
    return True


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
    parser.add_argument("--executor", choices=["direct", "compiled"], default="direct")
    parser.add_argument("--onnxruntime", action="store_true", help="count what onnxruntime passes instead")
    args = parser.parse_args()
    os.environ["GRAPHRT_CACHE"] = "off"
    names, listed = [name for name in cases() if re.search(args.k, name)], known_failures()
    if args.onnxruntime:
        print(f"onnxruntime passes {sum(passes_in_onnxruntime(cases()[name]) for name in names):,} of {len(names):,}.")
        return 0
    counts, surprises = Counter(), 0
    with ProcessPoolExecutor(args.j, multiprocessing.get_context("spawn")) as pool:
        outcomes = pool.map(partial(outcome, executor=args.executor), names, chunksize=8)
        for name, (kind, message) in zip(names, outcomes, strict=True):
            expected, text = listed.get(name, ("passes", ""))
            counts[kind] += 1
            if kind != expected or text not in message:
                surprises += 1
                print(f"{name} {kind}, against the list: {message[:400]}", flush=True)
    summary = ", ".join(f"{kind}: {count:,}" for kind, count in counts.most_common())
    print(f"onnx {onnx.__version__}, {len(names):,} cases, {args.executor}. {summary}. Not as listed: {surprises}.")
    return 1 if surprises or not names else 0


if __name__ == "__main__":
    sys.exit(main())
