"""Run a model on arrays from files, or on random ones."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

import graphrt
from graphrt.cli import options
from graphrt.cli.terminal import progress, show_table, tell
from graphrt.errors import GraphrtError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    parser.add_argument("-o", "--output", metavar="OUT.npz", help="write the results here, as well as summing them up")
    options.add_inputs(parser)
    parser.add_argument("--random", action="store_true", help="draw the inputs that no file gives; --shape implies it")
    parser.add_argument("--fetch", action="append", metavar="NAME", help="an output or inner value; may be repeated")
    options.add_execution(parser)


def run(args: Namespace) -> None:
    from graphrt.cli.feeds import files_of, inputs_from
    from graphrt.formats.arrays import storable, write_npz
    from graphrt.ir import dtype_name

    if args.output is not None:
        if not args.output.lower().endswith(".npz"):
            raise GraphrtError(f"Cannot write {args.output}: the results are named arrays, so end the name in .npz.")
        options.refuse_overwrite(args.output, files_of(args.inputs))
    random = args.random or bool(args.shape)
    with progress("Loading the model"):
        model = graphrt.load(args.model, **options.execution(args))
    if not (args.inputs or random) and (needed := [f"{n}: {t}" for n, t in model.program.inputs if not t.optional]):
        raise GraphrtError(f"The model takes {', '.join(needed)}. Give --inputs FILE.npz, or --random.")
    inputs = inputs_from(args, model.program, random=random)
    with progress("Running"):
        results = flattened(model.run(inputs, args.fetch, seed=args.seed))
    if args.output is not None:
        write_npz(args.output, results)
        for name, array in results.items():
            if (stored := storable(array.dtype)) != array.dtype:
                tell(f"NumPy's files have no {array.dtype}, so {name!r} is stored as {stored}, with the same values.")
    show_table(
        (name, f"{dtype_name(array.dtype)}{list(array.shape)}", _summary(array)) for name, array in results.items()
    )


def flattened(results: Mapping[str, Any]) -> dict[str, Any]:
    """The items of a sequence become NAME[0], NAME[1] and so on. An empty optional is left out.

    A list of dicts becomes a vector for each key: NAME[KEY].
    """
    import numpy as np

    arrays = {name: value for name, value in results.items() if hasattr(value, "dtype")}
    for name, value in results.items():
        items = dict(enumerate(value if isinstance(value, list) else ()))
        if isinstance(items.get(0), dict):
            items = {key: np.array([entries[key] for entries in value], np.float32) for key in items[0]}
        for index, item in items.items():
            if arrays.setdefault(key := f"{name}[{index}]", item) is not item:
                raise GraphrtError(f"{key!r} names both an output and an item of {name!r}. Choose one with --fetch.")
    return arrays


def _summary(array: Any) -> str:
    import numpy as np

    if array.dtype.kind == "O":
        return " ".join(f"{text!r:.40}" for text in array.flat[:8]) + " ..." * (array.size > 8)
    if array.size <= 8:
        return " ".join(map(str, array.flat))
    values = np.abs(array) if array.dtype.kind == "c" else array.astype("float64")
    finite = values[np.isfinite(values)]
    parts = [f"{what} {getattr(finite, what)():.6g}" for what in ("min", "mean", "max") if finite.size]
    parts += [f"{array.size - finite.size:,} not finite"] * (finite.size < array.size)
    return "magnitude: " * (array.dtype.kind == "c") + ", ".join(parts)
