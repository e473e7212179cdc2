"""Show where a run's time goes, by the model's own op names. Inputs that no file gives are random."""

from argparse import ArgumentParser, Namespace
from collections import defaultdict

from graphrt.cli import options
from graphrt.cli.terminal import counted, progress, show, show_table


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    options.add_inputs(parser)
    parser.add_argument("--runs", type=options.natural, default=10, metavar="N", help="runs to time (default: 10)")
    parser.add_argument("--top", type=options.natural, default=20, metavar="N", help="ops to list (default: 20)")
    options.add_execution(parser)


def run(args: Namespace) -> None:
    from graphrt.cli.feeds import inputs_from
    from graphrt.convert.load import read_model
    from graphrt.runtime.devices import resolve
    from graphrt.runtime.profile import profile
    from graphrt.runtime.run import options_for

    settings = options_for(resolve(args.device), args.optimize, args.precision)
    with progress("Loading the model"):
        program, params = read_model(args.model)
    inputs = inputs_from(args, program, random=True)
    with progress("Compiling and timing"):
        wall, rows = profile(program, params, settings, inputs, args.runs)

    def cost(seconds: float) -> tuple[str, str]:
        return f"{seconds * 1e3:.3f}", f"{seconds / wall:.1%}"

    kinds: defaultdict[str, list[float]] = defaultdict(list)
    for row in rows:
        kinds[row.kind].append(row.seconds)
    by_kind = [
        (*cost(sum(kinds[kind])), len(kinds[kind]), kind) for kind in sorted(kinds, key=lambda k: -sum(kinds[k]))
    ]
    rest = (*cost(max(wall - sum(row.seconds for row in rows), 0)), "", "(dispatch and host steps)")
    show(f"{wall * 1e3:.3f} ms a run on {settings.device.name}, over {counted(args.runs, 'run')}\n")
    show_table([("ms", "share", "ops", "kind"), *by_kind, rest], right=(0, 1, 2))
    if slowest := [(*cost(row.seconds), row.kind, row.origin) for row in rows[: args.top]]:
        show()
        show_table([("ms", "share", "kind", "name"), *slowest], right=(0, 1))
