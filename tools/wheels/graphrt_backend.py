"""The build backend: scikit-build-core's, which also asks for `ziglang` where there is no compiler for the kernels."""

import os
import shutil
import sys

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

ZIG = "ziglang>=0.14; platform_machine in 'x86_64 AMD64 aarch64 arm64' and platform_system in 'Linux Darwin Windows'"


def _compiler() -> list[str]:
    """Microsoft's compiler has no vector extensions, so it does not count."""
    has_one = os.environ.get("CXX") or (sys.platform != "win32" and any(map(shutil.which, ("c++", "g++", "clang++"))))
    return [] if has_one else [ZIG, "ninja"]


def get_requires_for_build_wheel(config_settings: dict | None = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _compiler()


def get_requires_for_build_editable(config_settings: dict | None = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _compiler()
