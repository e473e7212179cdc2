"""Run a Python program with graphrt in onnxruntime's place."""

import importlib.util
import os
import runpy
import sys

from graphrt.onnxruntime import install

USAGE = "usage: python -m graphrt.onnxruntime (SCRIPT | -m MODULE) [ARGUMENT ...]"


def main(arguments: list[str]) -> None:
    match arguments:
        case ["-h" | "--help"]:
            print(f"{USAGE}\n\n{__doc__}")
        case ["-m", module, *rest]:
            install()
            if importlib.util.find_spec(module.partition(".")[0]) is None:
                sys.exit(f"There is no module {module!r} to run.")
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_] if not script.startswith("-"):
            if not os.path.exists(script):
                sys.exit(f"{script} does not exist. Give the path of a Python script, or -m and a module's name.")
            if not sys.flags.safe_path:
                sys.path[0] = os.path.dirname(os.path.realpath(script))  # As `python SCRIPT` has it.
            install()
            sys.argv = arguments
            runpy.run_path(os.path.abspath(script), run_name="__main__")
        case _:
            sys.exit(USAGE)


if __name__ == "__main__":
    main(sys.argv[1:])
