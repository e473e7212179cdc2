"""Windows' own Python on Linux, from conda-forge: its headers for cross-compiling, and its interpreter under Wine."""

import os
import subprocess
import sys
from pathlib import Path

VERSION = "{}.{}".format(*sys.version_info)
TAG = VERSION.replace(".", "")
HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / f"graphrt-windows-{VERSION}"
PYTHON = HOME / "python"
PACKAGES = PYTHON / "Lib" / "site-packages"

# Wine's own C and C++ runtimes lack functions that NumPy and jaxlib call, so Microsoft's are used.
_RUNTIMES = "ucrtbase,msvcp140,msvcp140_1,msvcp140_2,vcruntime140,vcruntime140_1,concrt140"
_WINE = {"WINEPREFIX": str(HOME / "wine"), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": "mscoree,mshtml="}


def fetch() -> None:
    """It needs micromamba. NumPy comes too, since its headers differ from those for Linux."""
    if not (PACKAGES / "numpy").exists():
        options = ["--prefix", str(PYTHON), "--platform", "win-64", "--channel", "conda-forge"]
        subprocess.run(["micromamba", "create", "--quiet", "--yes", *options, f"python={VERSION}"], check=True)
        install("numpy")


def install(*requirements: str) -> None:
    options = ["--target", str(PACKAGES), "--platform", "win_amd64", "--only-binary", ":all:", "--no-compile"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", *options, *requirements], check=True
    )


def run(*arguments: str, cwd: Path) -> int:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | _WINE
    if not (HOME / "wine").exists():
        subprocess.run(["wine", "winecfg", "-v", "win10"], env=environment, check=True)
        subprocess.run(["wineserver", "--wait"], env=environment, check=True)
    environment["WINEDLLOVERRIDES"] += f";winedbg.exe=d;{_RUNTIMES}=n"
    environment["WINEPATH"] = f"Z:{PYTHON}/Library/bin"
    return subprocess.run(["wine", PYTHON / "python.exe", *arguments], env=environment, cwd=cwd).returncode
