"""Run a module with the extension from a build folder in place of the installed one.

python tools/check/native/with_build.py FOLDER MODULE [ARGUMENT...]
"""

import importlib.util
import runpy
import sys
from pathlib import Path

folder, *sys.argv = sys.argv[1:]


class Finder:
    @staticmethod
    def find_spec(name, *_):
        package, _, module = name.rpartition(".")
        if package == "graphrt.native" and module.startswith("_"):
            (path,) = Path(folder).glob(f"{module}.*so")
            return importlib.util.spec_from_file_location(name, path)


sys.meta_path.insert(0, Finder)
sys.path[0] = ""
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
