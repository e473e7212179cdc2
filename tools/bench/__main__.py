"""Every benchmark: `make bench BENCH="SECTION ARGUMENT..."`."""

from tools import parts

SECTIONS = {
    "calls": "calls",
    "checkpoints": "checkpoints",
    "finetune": "finetune",
    "forests": "forests",
    "gpu": "gpu",
    "libraries": "libraries",
    "load": "load_time",
    "recompute": "recompute",
    "scale": "scale",
    "written": "written",
}

raise SystemExit(parts.run("tools.bench", SECTIONS))
