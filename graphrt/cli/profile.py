"""Show where a run's time goes, by the model's own op names. Inputs that no file gives are random."""

from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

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
    from graphrt.runtime.plan import checked_threads, options_for
    from graphrt.runtime.profile import Row, profile

    settings = options_for(resolve(args.device), args.optimize, args.precision, args.executor)
    with progress("Loading the model"):
        program, params = read_model(args.model)
    inputs = inputs_from(args, program, random=True)
    with progress("Timing"):
        wall, rows = profile(program, params, settings, inputs, args.runs, checked_threads(args.threads))

    def cost(part: Sequence[Any]) -> tuple[str, str, str]:
        seconds, flops = sum(row.seconds for row in part), sum(row.flops for row in part)
        return f"{seconds * 1e3:.3f}", f"{seconds / wall:.1%}", f"{flops / seconds / 1e9:.1f}" if flops else ""

    def table(header: Sequence[str], lines: Sequence[Sequence[Any]], numbers: int) -> None:
        shown = [i for i in range(len(header)) if any(line[i] != "" for line in lines)]
        right = range(sum(i < numbers for i in shown))
        show_table([[line[i] for i in shown] for line in (header, *lines)], right=right)

    kinds = defaultdict(list)
    for row in rows:
        kinds[row.kind.partition("+")[0]].append(row)
    by_kind = sorted(kinds.items(), key=lambda item: -sum(row.seconds for row in item[1]))
    rest = Row("", "(dispatch and host steps)", max(wall - sum(row.seconds for row in rows), 0))
    lines = [*((*cost(part), len(part), kind) for kind, part in by_kind), (*cost([rest]), "", rest.kind)]
    show(
        f"{wall * 1e3:.3f} ms a run on {settings.device.name}, {settings.executor}, over {counted(args.runs, 'run')}\n"
    )
    table(("ms", "share", "GFLOP/s", "ops", "kind"), lines, 4)
    if slowest := [(*cost([row]), row.kind, row.shapes, row.origin) for row in rows[: args.top]]:
        show()
        table(("ms", "share", "GFLOP/s", "kind", "operands", "name"), slowest, 3)
