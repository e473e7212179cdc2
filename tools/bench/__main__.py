"""Every benchmark: `make bench BENCH="SECTION ARGUMENT..."`."""

import compileall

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

compileall.compile_dir(parts.ROOT / "graphrt", quiet=1)  # As pip does, since the imports are timed too.
raise SystemExit(parts.run("tools.bench", SECTIONS))
