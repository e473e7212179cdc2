"""A forked child has only the thread that forked, and would wait for ever for what another thread held or was doing.

So the child gets locks of its own, the fork waits for an import that graphrt has under way, and a child that would
need the threads of its parent's JAX is told so.
"""

import _imp
import functools
import os
import sys
import threading
import time
from contextlib import AbstractContextManager, suppress
from types import FrameType
from typing import Any

from graphrt.errors import GraphrtError
from graphrt.extras import import_jax

_PATIENCE = 30  # Seconds. The import may itself be waiting for the thread that forks.

_generation = 0  # How many forks lie behind this process.
_jax_started = _jax_inherited = False


class Lock:
    """A re-entrant lock, taken by `with lock():`. It is free in a forked child, so what it guards must be whole between
    any two statements."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __call__(self) -> AbstractContextManager[Any]:
        return self._locks.get(_generation) or self._locks.setdefault(_generation, threading.RLock())


def claim_jax() -> None:
    """Call this before JAX is asked for a device or computes anything."""
    global _jax_started
    if _jax_inherited:
        raise GraphrtError(
            "This process was forked after JAX had started, so it cannot compile or run JAX code. Use the direct "
            "executor, or start the process with multiprocessing.get_context('spawn'): a Model can be pickled."
        )
    if not _jax_started:
        import_jax()
        _jax_started = True


def _before_fork() -> None:
    """Wait for imports, and keep Python's import lock so that no other begins."""
    global _jax_started
    deadline = time.monotonic() + _PATIENCE
    _imp.acquire_lock()
    while _another_thread_imports() and time.monotonic() < deadline:
        _imp.release_lock()
        try:
            _pause()
        finally:
            _imp.acquire_lock()
    _jax_started = _jax_started or ("jax" in sys.modules and _xla_has_threads())


def _another_thread_imports() -> bool:
    frames = sys._current_frames()
    return any(_imports(frame) for thread, frame in frames.items() if thread != threading.get_ident())


def _imports(frame: FrameType | None) -> bool:
    """Whether a thread at this frame is importing graphrt, or something on its account, or is loading its plugins."""
    inside_import = False
    while frame:
        name, module = frame.f_code.co_name, str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] == "graphrt" and (inside_import or name in ("<module>", "load_plugins_once")):
            return True
        inside_import = inside_import or name == "_find_and_load"
        frame = frame.f_back
    return False


def _pause() -> None:
    """`logging` may have taken its lock for the fork already, and a module that makes a logger needs it."""
    lock: Any = getattr(sys.modules.get("logging"), "_lock", None)
    held = lock is not None and lock._is_owned()
    if held:
        lock.release()
    try:
        time.sleep(0.005)
    finally:
        if held:
            lock.acquire()


def _xla_has_threads() -> bool:
    """Whether the application has started JAX itself. JAX has no public way to ask that, but Linux lists threads."""
    tasks = "/proc/self/task"
    for thread in os.listdir(tasks) if os.path.isdir(tasks) else ():
        with suppress(OSError), open(f"{tasks}/{thread}/comm", "rb") as name:
            if name.read().startswith(b"tf_XLA"):
                return True
    return False


def _in_child() -> None:
    global _generation, _jax_inherited
    _generation, _jax_inherited = _generation + 1, _jax_started
    if sys.version_info < (3, 12):
        _free_cached_properties()
    _imp.release_lock()


def _free_cached_properties() -> None:
    """Until Python 3.12, a cached property is computed under a lock that belongs to its class."""
    modules = [module for name, module in sys.modules.items() if name.startswith("graphrt.") and module]
    for kind in {value for module in modules for value in vars(module).values() if isinstance(value, type)}:
        for member in vars(kind).values():
            if isinstance(member, functools.cached_property):
                vars(member)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_imp.release_lock, after_in_child=_in_child)
