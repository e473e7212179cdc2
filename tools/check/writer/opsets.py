"""Write each recorded case at every opset: it must give its recorded results in onnxruntime, or be refused.

usage: python -m tools.check opsets [-k REGEX] [--opsets N ...]
"""

import argparse
import os
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import graphrt
from graphrt.convert.onnx.writer.opsets import NEWEST, OLDEST
from tools import peers
from tools.check.paddle_ops import recorded
from tools.check.writer.cases import problem_with


def sweep(case, opsets, path):
    """For each opset: None for a refusal, or else what is wrong with the file, which is "" if nothing is."""
    model, found = graphrt.load(case), {}
    for opset in opsets:
        try:
            model.save(path, opset=opset)
        except graphrt.GraphrtError:
            found[opset] = None
        else:
            found[opset] = problem_with(path, case)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="run only the cases whose name matches")
    parser.add_argument("--opsets", type=int, nargs="+", default=range(OLDEST, NEWEST + 1), metavar="N")
    args, counts = parser.parse_args(), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        cases = [recorded.unpack(name, scratch) for name in recorded.names() if re.search(args.k, name)]
        if os.environ.get("GRAPHRT_CORPUS"):
            cases += sorted(
                run.parent for run in peers.corpus().rglob("io_0.npz") if re.search(args.k, run.parent.name)
            )
        for case in cases:
            found = sweep(case, args.opsets, Path(scratch, "written.onnx"))
            counts.update("refused" if text is None else "fail" if text else "pass" for text in found.values())
            if failed := [opset for opset, text in found.items() if text]:
                print(f"{case.name} at {failed}: {found[failed[0]]}", flush=True)
    print(f"{len(cases)} cases at {len(args.opsets)} opsets: {counts['pass']:,} files pass, {counts['fail']} fail, "
          f"and {counts['refused']} are refused.")  # fmt: skip
    return not counts["pass"] or counts["fail"] > 0


if __name__ == "__main__":
    sys.exit(main())
