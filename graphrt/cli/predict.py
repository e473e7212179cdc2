"""Run a model on pictures or texts, and give a result for each.

Without -o, the results are printed as JSON Lines. An item that cannot be read gets an error, and the exit status is 1.
"""

import itertools
import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from pathlib import Path

from graphrt.cli import options, task_flags
from graphrt.cli.terminal import counted, tell
from graphrt.errors import GraphrtError


def add_arguments(parser: ArgumentParser) -> None:
    task_flags.add_model(parser)
    add = parser.add_argument
    add(
        "items",
        nargs="+",
        metavar="ITEM",
        help="a picture or a folder of them; a text, or a table or .txt of them; or -",
    )
    add("-o", "--output", metavar="FILE", help="a .csv or a .jsonl")
    add("--draw", type=Path, metavar="FOLDER", help="write each picture there, with its result on it")
    task_flags.add_generation(parser)


def run(args: Namespace) -> None:
    from graphrt.tasks.items import as_json, draw_into, items_in, results_file
    from graphrt.tasks.prediction import predictor_for
    from graphrt.tasks.progress import counting

    if args.output:
        options.refuse_overwrite(args.output, args.items)
    if args.draw and any(
        os.path.isdir(name) and args.draw.resolve().is_relative_to(Path(name).resolve()) for name in args.items
    ):
        raise GraphrtError(f"Cannot draw into {args.draw}: this command reads that folder. Choose another.")
    predictor = predictor_for(args.model, **task_flags.keywords(args, "items", "output", "draw") | {"progress": False})
    draw = args.draw and draw_into(args.draw, predictor)
    bar, done, failed = bool(args.output) or not sys.stdout.isatty(), 0, 0
    can_count = bar and all(name != "-" for name in args.items)
    total = sum(1 for _ in items_in(args.items, predictor)) if can_count else None
    named, items = itertools.tee(items_in(args.items, predictor))
    printing = nullcontext(lambda row: print(as_json(row, sys.stdout.encoding), flush=total is None))
    with results_file(Path(args.output), predictor.task.keys) if args.output else printing as write:
        for item, result in counting(zip(named, predictor.results(items), strict=True), total, bar):
            write({"item": item} | result)
            done, failed = done + 1, failed + ("error" in result)
            if draw and "error" not in result:
                draw(item, result)
        if not done:
            raise GraphrtError(f"There is nothing to predict in {', '.join(args.items[:3])}.")
    if args.output:
        tell(f"Wrote {args.output}: {counted(done, 'result')}.")
    if failed:
        raise GraphrtError(f"{failed:,} of {counted(done, 'item')} could not be read. Each has an error in its row.")
