"""Write each node case of ONNX's test suite that graphrt passes, read the file again, and compare once more.

usage: python -m tools.check round-trip [-k REGEX] [--opset N] [--onnxruntime]
"""

import argparse
import copy
import re
import sys

import onnx

import graphrt
from graphrt import onnx_backend
from graphrt.convert.load import as_onnx
from tools.check.conformance import as_array, cases, compare, known_failures, passes_in_onnxruntime

SHARE = 0.95


def written(case, opset, any_runtime=False):
    model = graphrt.load(case.model)
    proto = as_onnx(model.program, model.params, opset, any_runtime).proto()
    onnx.checker.check_model(proto, full_check=True)
    return proto


def check_again(case, opset):
    prepared = onnx_backend.prepare(written(case, opset, any_runtime=True))
    for inputs, expected in case.data_sets:
        compare(expected, prepared.run(list(map(as_array, inputs))), case)


def check_in_onnxruntime(case, opset):
    other = copy.copy(case)
    other.model = written(case, opset)
    assert passes_in_onnxruntime(other), "onnxruntime fails or differs"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="run only the cases whose name matches")
    parser.add_argument("--opset", type=int)
    parser.add_argument("--onnxruntime", action="store_true", help="run the files there, where it passes the original")
    args = parser.parse_args()
    failing = known_failures()
    chosen = [case for name, case in cases().items() if re.search(args.k, name) and name not in failing]
    chosen = list(filter(passes_in_onnxruntime, chosen)) if args.onnxruntime else chosen
    passed = 0
    for case in chosen:
        try:
            (check_in_onnxruntime if args.onnxruntime else check_again)(case, args.opset)
            passed += 1
        except Exception as error:
            print(f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
    where = "onnxruntime" if args.onnxruntime else "graphrt"
    print(f"onnx {onnx.__version__}: of the {len(chosen):,} cases that {where} passes, {passed:,} pass once written.")
    return not chosen or passed < SHARE * len(chosen)


if __name__ == "__main__":
    sys.exit(main())
