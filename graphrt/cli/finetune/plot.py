"""The curves of a run, as a picture."""

import io
from argparse import Namespace
from pathlib import Path

from graphrt.cli import options
from graphrt.cli.finetune.output import files_read, require_folder
from graphrt.errors import GraphrtError
from graphrt.extras import require
from graphrt.formats.durable import refuse_replacing, write_bytes
from graphrt.training import Trained
from graphrt.training.history import HELD_OUT, Figures


def check_plot(args: Namespace) -> None:
    path = args.plot
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or path.is_dir():
        raise GraphrtError(f"Cannot write {path}: a plot is a file whose name ends in .png, .svg or .pdf.")
    options.refuse_overwrite(str(path), files_read(args))
    refuse_replacing(path, path.suffix.lower())
    require_folder(path, path.parent)
    require("matplotlib.figure", extra="plot")


def write_plot(path: Path, before: Figures, trained: Trained) -> None:
    """A panel for each figure. `before` is the held-out curve's point at epoch 0."""
    figure = require("matplotlib.figure", extra="plot").Figure(figsize=(5 * len(before), 3.6), layout="constrained")
    panels = figure.subplots(1, len(before), squeeze=False)[0]
    for axes, key, title in zip(panels, ["loss", *list(before)[1:]], before, strict=True):
        training = [(row["epoch"], row[key]) for row in trained.epochs if key in row]
        held_out = [(row["epoch"], row[HELD_OUT + key]) for row in trained.epochs if HELD_OUT + key in row]
        for label, points in (("training", training), ("held out", [(0, before[title]), *held_out])):
            axes.plot(*zip(*points, strict=True), marker=".", label=label)
        if trained.best:
            axes.axvline(trained.best["epoch"], color="grey", linestyle=":", label="kept")
        axes.set(xlabel="epoch", title=title)
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.legend()
    figure.savefig(buffer := io.BytesIO(), format=path.suffix[1:].lower(), dpi=120)
    write_bytes(path, buffer.getvalue())
