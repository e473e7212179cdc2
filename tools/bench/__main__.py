"""Every benchmark: `make bench BENCH="SECTION ARGUMENT..."`."""

from tools import parts

SECTIONS = {
    "calls": "calls",
    "checkpoints": "checkpoints",
    "detector": "detector",
    "finetune": "finetune",
    "forests": "forests",
    "gpu": "gpu",
    "language": "language",
    "libraries": "libraries",
    "predict": "predict",
    "recompute": "recompute",
    "scale": "scale",
    "start": "start",
    "suppression": "suppression",
    "written": "written",
}

raise SystemExit(parts.run("tools.bench", SECTIONS))
