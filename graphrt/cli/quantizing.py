"""The options of `graphrt convert --quantize`, and what it prints."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from graphrt.cli import options
from graphrt.cli.terminal import counted, progress, show, show_table, size_of, tell
from graphrt.errors import GraphrtError

if TYPE_CHECKING:
    from graphrt.edit.quantizing import Report
    from graphrt.model import Model

_MOST_NAMES = 12


def add_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("quantising, after the other edits; --inputs count as samples too")
    group.add_argument("--quantize", choices=options.QUANTIZED, help="store the weights in fewer bits")
    group.add_argument(
        "--calibration",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="samples: .npz or .npy files of typical inputs",
    )
    group.add_argument(
        "--max-drop",
        type=options.share,
        metavar="DROP",
        help="of the task's figure (default: 0.01), or without labels the outputs' error (default: 0.1; int4: 0.3)",
    )
    group.add_argument(
        "--keep", action="append", metavar="PATTERN", help="leave layers with this in their name alone; may be repeated"
    )


def check(args: Namespace) -> None:
    for name in ("calibration", "max_drop", "keep"):
        if getattr(args, name) is not None and not args.quantize:
            raise GraphrtError(f"--{name.replace('_', '-')} is for --quantize. Add that, or leave it out.")


def quantized(args: Namespace, model: "Model") -> "Model":
    from graphrt import edit
    from graphrt.cli.feeds import read_inputs

    reports: list[Report] = []
    settings: dict[str, Any] = {"max_drop": args.max_drop, "keep": args.keep or (), "report": reports.append}
    given = read_inputs(args.inputs, model.program)
    is_whole = bool(given) and all(name in given for name, type_ in model.program.inputs if not type_.optional)
    samples, checks = (_batches(args.calibration, model) if args.calibration else None), given if is_whole else None
    if samples is None and is_whole:
        samples, checks = iter([given]), None
    if samples is None and args.max_drop is not None:
        raise GraphrtError("--max-drop is measured on samples. Give --data, --calibration, or all the --inputs.")
    with progress("Quantising"):
        small = edit.quantize(model, args.quantize, samples, held_out=checks, **settings)
    if samples is None:
        _measure_on_random_inputs(args, model, small, reports[0])
    show_report(reports[0], args.quantize, "random inputs" if samples is None else "held-out samples")
    if samples is None:
        gain = "lets layers multiply in integers, which is faster" if args.quantize == "int8" else "measures the harm"
        show(f"Only weights are rounded. Giving samples, with --data or --calibration, {gain}.")
    return small


def show_report(report: "Report", kind: str, source: str = "held-out samples") -> None:
    before, after = report.sizes
    show(
        f"Quantised to {kind}: the weights go from {size_of(before)} to {size_of(after)}, "
        f"{after / max(before, 1):.2f} of their size."
    )
    if report.figures:
        figures = " to ".join(f"{figure:.4g}" for figure in report.figures)
        show(f"On held-out samples, {report.figure} goes from {figures}. It may be worse by {report.bound:g}.")
    if report.error is not None:
        bound = "" if report.figures else f" It may be {report.bound:g}."
        show(f"On held-out samples, the outputs' error is {report.error:.2g} of their spread.{bound}")
    if report.outputs and report.seconds:
        rows, (slow, fast) = list(report.outputs.items()), report.seconds
        show(
            f"On one batch of {source}, a run goes from {slow * 1e3:.3g} ms to {fast * 1e3:.3g} ms, and outputs differ:"
        )
        show_table(rows[:_MOST_NAMES] + [("...", "")] * (len(rows) > _MOST_NAMES), (), "  ")
    if report.integer_layers:
        show(f"{report.integer_layers:,} of {counted(report.layers, 'layer')} multiply in integers.")
    for why, names in report.stayed.items():
        more = f", and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
        show(f"{counted(len(names), 'layer')} in {why}:\n  {', '.join(names[:_MOST_NAMES])}{more}")


def _batches(paths: list[str], model: "Model") -> Iterator[Any]:
    from graphrt.cli.feeds import read_inputs

    return (read_inputs([path], model.program) for path in paths)


def _measure_on_random_inputs(args: Namespace, model: "Model", small: "Model", report: "Report") -> None:
    from graphrt.cli.feeds import inputs_from

    try:
        inputs = inputs_from(args, model.program, random=True)
        with progress("Measuring the error"):
            report.compare(model, small, inputs)
    except GraphrtError as error:
        if args.inputs or args.shape:
            raise
        tell(f"The error and the speed were not measured. Give samples, or --shape, for that. {error}")
