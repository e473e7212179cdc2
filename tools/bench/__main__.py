"""Benchmark graphrt beside its peers: `make bench`, or `python -m tools.bench --help`."""

import argparse
import json
import re
import sys
from importlib.util import find_spec
from pathlib import Path

from tools.bench import decoders, measure, report
from tools.bench.workloads import ENDURANCE, INFERENCE, STREAMS, TRAINING

RESULTS = Path("docs/performance.json")
SECTIONS = {
    "streams": STREAMS,
    "inference": INFERENCE,
    "decoders": decoders.DECODERS,
    "training": TRAINING,
    "endurance": ENDURANCE,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="only the workloads whose title matches")
    parser.add_argument("--sections", nargs="*", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--skip", nargs="+", choices=["OpenVINO", "compiled", "bfloat16", "control"], default=[])
    parser.add_argument("--rounds", type=int, default=7, help="blocks per engine (default: 7)")
    parser.add_argument("--paddle", default=".venv-paddle3/bin/python", help="a Python that has paddlepaddle")
    parser.add_argument("--write", action="store_true", help="put these rows into docs/performance.md and its chart")
    args = parser.parse_args()
    skipped = {*args.skip, *([] if find_spec("openvino") else ["OpenVINO"])}

    results = {section: {} for section in SECTIONS}
    for section in args.sections:
        for workload in (item for item in SECTIONS[section] if re.search(args.k, item.title, re.IGNORECASE)):
            if section == "decoders":
                print(f"{section}: {workload.title}", file=sys.stderr)
                engines = [engine for engine in ("onnxruntime", "graphrt", "control") if engine not in skipped]
                results[section][workload.title] = decoders.compare(workload, engines, min(args.rounds, 3))
                continue
            model = workload.fetch()
            if model is None or (model.suffix == ".pdmodel" and not Path(args.paddle).exists()):
                print(f"Skipped {workload.title}: it needs GRAPHRT_CORPUS and {args.paddle}.", file=sys.stderr)
                continue
            print(f"{section}: {workload.title}", file=sys.stderr)
            if section == "endurance":
                results[section][workload.title] = measure.endurance(workload)
                continue
            if section == "streams":
                results[section][workload.title] = measure.stream(workload, ["onnxruntime", "graphrt"], args.rounds)
                continue
            if section == "training":
                engines = ["PyTorch", "graphrt gradient"]
            elif model.suffix == ".pdmodel":
                engines = ["Paddle", "graphrt", "OpenVINO", "compiled", "bfloat16"]
            else:
                engines = ["onnxruntime", "graphrt", "control", "OpenVINO", "compiled", "bfloat16"]
            engines = [engine for engine in engines if engine not in skipped]
            results[section][workload.title] = measure.compare(workload, engines, args.rounds, args.paddle)

    print("\n\n".join(table for table in report.tables(results).values() if table))
    if args.write:
        saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        results = {section: saved.get(section, {}) | results[section] for section in SECTIONS}
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")
        report.write(results, RESULTS.with_suffix(".md"), args.paddle)


if __name__ == "__main__":
    try:
        main()
    except measure.EngineFailed as error:
        sys.exit(str(error))
