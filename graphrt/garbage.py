"""Building a program makes many small objects that live on. That sets off a full garbage collection, which walks all
the objects of JAX and of the application, finds nothing, and takes longer than loading a small model."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_paused = False


@contextmanager
def collection_paused() -> Iterator[None]:
    """Whoever turned the collector off turns it on again, so pauses may nest and overlap."""
    global _paused
    if not gc.isenabled():
        yield
        return
    modules = len(sys.modules)
    try:
        _paused = True
        gc.disable()
        yield
    finally:
        if len(sys.modules) > modules and not gc.get_freeze_count():  # Most of what is new is code, and will stay.
            gc.freeze()
            gc.unfreeze()  # All objects are now in the oldest generation, without having been walked.
        _resume()


def _resume() -> None:
    global _paused
    gc.enable()
    _paused = False


if hasattr(os, "register_at_fork"):  # The thread that would end the pause is not in the child.
    os.register_at_fork(after_in_child=lambda: _resume() if _paused else None)
