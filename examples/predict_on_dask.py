"""Run `predict` over a folder of pictures on a Dask cluster.

    python examples/predict_on_dask.py mine.onnx pictures/ results.jsonl [--scheduler ADDRESS]

Every worker needs graphrt, and must see the folder under the same path. The model is sent to each of them once.
Without a scheduler's address, two workers start on this machine.
"""

import argparse
import json
from pathlib import Path

from distributed import Client

import graphrt

FILES_PER_TASK = 256


def predicted(paths, model):
    return [{"item": path} | result for path, result in zip(paths, graphrt.predict(model, paths), strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "folder", "results"):
        parser.add_argument(name)
    parser.add_argument("--scheduler")
    args = parser.parse_args()
    paths = sorted(str(path.absolute()) for path in Path(args.folder).rglob("*") if path.is_file())
    shares = [paths[start : start + FILES_PER_TASK] for start in range(0, len(paths), FILES_PER_TASK)]
    local = {} if args.scheduler else {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}

    with Client(args.scheduler, **local) as client, open(args.results, "w", encoding="utf-8") as file:
        model = client.scatter(
            graphrt.load(args.model, threads=1), broadcast=True, hash=False
        )  # A worker has one core.
        for task in client.map(predicted, shares, model=model):
            file.writelines(json.dumps(row) + "\n" for row in task.result())
    print(f"Wrote {len(paths):,} results to {args.results}.")


if __name__ == "__main__":
    main()
