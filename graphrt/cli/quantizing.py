"""The options of `graphrt convert --quantize`."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from graphrt.cli import options, task_flags
from graphrt.cli.terminal import progress, show, tell
from graphrt.errors import GraphrtError

if TYPE_CHECKING:
    from graphrt.edit.quantizing import Report
    from graphrt.model import Model


def add_bounds(add: Any) -> None:
    """The flags that `finetune` has too."""
    add("--quantize", choices=("int8", "int4", "float16"), help="store the weights in fewer bits")
    add(
        "--max-drop",
        type=options.share,
        metavar="DROP",
        help="of the task's figure (default: 0.01), or without labels the outputs' error (default: 0.1; int4: 0.3)",
    )
    add("--keep", action="append", metavar="PATTERN", help="leave layers with this in their name in float32")


def add_arguments(parser: ArgumentParser) -> None:
    add_bounds(add := parser.add_argument_group("quantising, after the other edits").add_argument)
    add(
        "--calibration", nargs="+", action="extend", metavar="FILE", help="samples, as .npz or .npy; --inputs count too"
    )
    task_flags.add_data(parser, required=False)
    task_flags.add_recipe(parser)


def check(args: Namespace) -> None:
    for needed, names in {"quantize": ("calibration", "data", "max_drop", "keep"), "data": _task_options(args)}.items():
        for name in names:
            if getattr(args, name) is not None and getattr(args, needed) is None:
                raise GraphrtError(f"--{name.replace('_', '-')} is for --{needed}. Add that, or leave it out.")
    if args.data is not None and (args.calibration or args.inputs):
        raise GraphrtError("--data gives the samples, so leave out --calibration and --inputs.")


def quantized(args: Namespace, model: "Model") -> "Model":
    from graphrt import edit
    from graphrt.cli.feeds import read_inputs

    reports: list[Report] = []
    settings: dict[str, Any] = {"max_drop": args.max_drop, "keep": args.keep or (), "report": reports.append}
    given = read_inputs(args.inputs, model.program)
    is_whole = bool(given) and all(name in given for name, type_ in model.program.inputs if not type_.optional)
    samples = [read_inputs([path], model.program) for path in args.calibration or ()]
    samples, checks = (samples, given if is_whole else None) if samples else ([given] if is_whole else [], None)
    if not samples and args.data is None and args.max_drop is not None:
        raise GraphrtError("--max-drop is measured on samples. Give --data, --calibration, or all the --inputs.")
    with progress("Quantising"):
        if args.data is None:
            small = edit.quantize(model, args.quantize, samples or None, held_out=checks, **settings)
        else:
            from graphrt.tasks.quantizing import quantize

            small = quantize(model, args.data, args.quantize, seed=args.seed, **settings, **_task_options(args))
    if samples or args.data is not None:
        show(str(reports[0]))
        return small
    _measure_on_random_inputs(args, model, small, reports[0])
    gain = "lets layers multiply in integers, which is faster" if args.quantize == "int8" else "measures the harm"
    show(f"{reports[0]}\nOnly weights are rounded. Giving samples, with --data or --calibration, {gain}.")
    return small


def _task_options(args: Namespace) -> dict[str, Any]:
    from graphrt.tasks.fields import names_of
    from graphrt.tasks.options import Options

    given = {name: getattr(args, name, None) for name in names_of(Options) if name not in ("classes", "seed")}
    return {name: value for name, value in given.items() if value is not None}


def _measure_on_random_inputs(args: Namespace, model: "Model", small: "Model", report: "Report") -> None:
    from graphrt.cli.feeds import inputs_from

    try:
        inputs = inputs_from(args, model.program, random=True)
        with progress("Measuring the error"):
            report.compare(model, small, inputs, "random inputs")
    except GraphrtError as error:
        if args.inputs or args.shape:
            raise
        tell(f"The error and the speed were not measured. Give samples, or --shape, for that. {error}")
