"""Calls, streams of new shapes, decoders and training steps beside the peers: the tables of docs/performance.md."""

import argparse
import json
import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from graphrt.cpu.emitted.epilogue import has_bfloat16_unit
from tools import peers
from tools.bench import decoders, measure, report
from tools.bench.workloads import ENDURANCE, HEADLINE, INFERENCE, STREAMS, TRAINING

RESULTS = Path("docs/performance.json")
SECTIONS = {
    "streams": STREAMS,
    "inference": INFERENCE,
    "decoders": decoders.DECODERS,
    "training": TRAINING,
    "endurance": ENDURANCE,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench calls", description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="only the workloads whose title matches")
    parser.add_argument("--sections", nargs="*", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--skip", nargs="+", choices=["OpenVINO", "compiled", "bfloat16", "control"], default=[])
    parser.add_argument("--rounds", type=int, default=7, help="blocks per engine (default: 7)")
    parser.add_argument("--write", action="store_true", help="put these rows into docs/performance.md and its chart")
    parser.add_argument("--quick", action="store_true", help="the twelve headline calls in float32, for 3 rounds")
    args = parser.parse_args()
    if args.quick:
        args.sections, args.rounds, args.skip = ["inference"], 3, [*args.skip, "compiled", "bfloat16", "control"]
    has_paddle = os.environ.get("GRAPHRT_CORPUS") and "inference" in args.sections and not args.quick
    args.paddle = str(peers.python("paddle3")) if has_paddle else ""
    skipped = {*args.skip, *([] if find_spec("openvino") else ["OpenVINO"])}

    results = {section: {} for section in SECTIONS}
    for section in args.sections:
        listed = HEADLINE if args.quick else SECTIONS[section]
        for workload in (item for item in listed if re.search(args.k, item.title, re.IGNORECASE)):
            print(f"{section}: {workload.title}", file=sys.stderr)
            if (row := _measure(section, workload, skipped, args)) is not None:
                results[section][workload.title] = row
                if args.write:  # At once, so that a later failure loses nothing.
                    _write(results, args.paddle)
    print("\n\n".join(table for table in report.tables(results).values() if table))


def _measure(section: str, workload: Any, skipped: set[str], args: argparse.Namespace) -> dict[str, Any] | None:
    def chosen(*engines: str) -> list[str]:
        return [engine for engine in engines if skipped.isdisjoint(engine.split())]

    has_unit = has_bfloat16_unit()  # Without one, the peers' bfloat16 is no match.

    if section == "decoders":
        return decoders.compare(workload, chosen("onnxruntime", "graphrt", "control"), min(args.rounds, 3))
    model = workload.fetch()
    if model is None or (model.suffix == ".pdmodel" and not args.paddle):
        print("Skipped: it needs GRAPHRT_CORPUS.", file=sys.stderr)
        return None
    if section == "endurance":
        return measure.endurance(workload)
    if section == "streams":
        return measure.stream(workload, ["onnxruntime", "graphrt"], args.rounds)
    if section == "training":
        engines = chosen("PyTorch", "graphrt gradient", *["PyTorch bfloat16", "bfloat16 gradient"] * has_unit)
    else:
        others = ["Paddle"] if model.suffix == ".pdmodel" else ["onnxruntime", "control"]
        rounded = ["bfloat16", *["OpenVINO bfloat16"] * has_unit] * workload.rounds
        engines = chosen(*others, "graphrt", "OpenVINO", "compiled", *rounded)
    return measure.compare(workload, engines, args.rounds, args.paddle)


def _write(results: dict[str, Any], paddle_python: str) -> None:
    saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    merged = {section: saved.get(section, {}) | results[section] for section in SECTIONS}
    for section, workloads in SECTIONS.items():
        merged[section] = {
            item.title: merged[section][item.title] for item in workloads if item.title in merged[section]
        }
    RESULTS.write_text(json.dumps(merged, indent=1) + "\n")
    report.write(merged, RESULTS.with_suffix(".md"), paddle_python)


if __name__ == "__main__":
    try:
        main()
    except measure.EngineFailed as error:
        sys.exit(str(error))
