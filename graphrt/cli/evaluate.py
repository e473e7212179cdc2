"""Score a model on labelled data: its figures, those of each class, and its worst mistakes."""

import json
import math
from argparse import ArgumentParser, Namespace

from graphrt.cli import task_flags
from graphrt.cli.terminal import show, show_table

_MOST_CLASSES = 30


def add_arguments(parser: ArgumentParser) -> None:
    task_flags.add_model(parser)
    task_flags.add_data(parser)
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_argument("--plot", metavar="FILE", help="draw the confusion matrix in a .png, .svg or .pdf")


def run(args: Namespace) -> None:
    from graphrt.tasks.evaluation import flattened, report_on

    report = report_on(args.model, args.data, **task_flags.keywords(args, "data", "json"))
    if args.json:
        return show(
            json.dumps({name: n if math.isfinite(n) else None for name, n in flattened(report).items()}, indent=1)
        )
    show_table([(name.replace("_", " "), f"{value:.4g}") for name, value in report.figures.items()], right=(1,))
    if classes := list(report.classes.items()):
        header = ("class", *classes[0][1])
        if len(classes) > _MOST_CLASSES:
            classes = sorted(classes, key=lambda item: min(item[1].values()))[:_MOST_CLASSES]
        rows = [
            (name, *(f"{n:,}" if isinstance(n, int) else f"{n:.3f}" for n in row.values())) for name, row in classes
        ]
        show(f"\nThe worst {len(rows)} classes; --json has all:" if len(rows) < len(report.classes) else "")
        show_table([header, *rows], right=range(1, len(header)))
    if report.mistakes:
        show()
        show_table([("worst mistakes", "expected", "found"), *(mistake[1:] for mistake in report.mistakes)])
    if args.plot:
        show(f"\nWrote {args.plot}")
