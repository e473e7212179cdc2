"""Fault injection, and the processes that the fault tests start: python -m tests.formats.faults ACTION PATH N."""

import io
import os
import signal
import sys
from pathlib import Path

from graphrt.errors import GraphrtError
from graphrt.formats import system
from graphrt.formats.bundle import save_model
from graphrt.formats.checkpoint import read_checkpoint
from graphrt.formats.program_file import load_program
from tests.formats.samples import numbered_model


def before_each_step(hook, patch=setattr):
    """Call `hook(step)` before each write, fsync, rename and unlink that reaches the operating system."""

    class Watched(io.FileIO):
        def write(self, data):
            hook("write")
            return super().write(data)

    def watch(name):
        real = getattr(os, name)
        patch(os, name, lambda *args, **more: (hook(name), real(*args, **more))[1])

    real_open = Path.open
    patch(
        Path, "open", lambda path, mode: io.BufferedWriter(Watched(path, "x")) if "x" in mode else real_open(path, mode)
    )
    for name in ("fsync", "replace", "unlink"):
        watch(name)
    if sys.platform == "win32":  # Its rename writes through, which stands for the sync of the folder.
        create, move = system.create, system._kernel.MoveFileExW

        def create_watched(path):
            with create(path) as file:
                return io.BufferedWriter(Watched(os.dup(file.fileno()), "w"))

        patch(system, "create", create_watched)
        patch(system._kernel, "MoveFileExW", lambda *args: (hook("replace"), move(*args), hook("fsync"))[1])


def die_at_each_step(folder, most):
    """Save over a model in folder/0, folder/1 and so on, each time in a process that is killed one step later."""
    for number in range(most):
        path = Path(folder, str(number), "m.grt")
        path.parent.mkdir()
        save_model(*numbered_model(1), path)
        if not os.fork():
            die_at(path, number)
            os._exit(0)
        if os.waitstatus_to_exitcode(os.wait()[1]) != -signal.SIGKILL:
            return
    sys.exit("The save never ended.")


def die_at(path, number):
    steps = []

    def hook(step):
        if len(steps) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        steps.append(step)

    before_each_step(hook)
    save_model(*numbered_model(2), path)


def run_out_of_room(path, size):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    try:
        save_model(*numbered_model(2), path)
    except GraphrtError as error:
        sys.exit(str(error))


def read_within(path, megabytes):
    """With only this much more address space than the process has now."""
    import resource

    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + (megabytes << 20)
    resource.setrlimit(resource.RLIMIT_AS, (size, size))
    try:
        (load_program if path.endswith(".grt") else read_checkpoint)(path)
    except GraphrtError as error:
        sys.exit(str(error))


def keep_saving(path, first):
    print("ready", file=sys.stderr, flush=True)
    sys.stdin.read()
    for number in range(40):
        save_model(*numbered_model(first + number % 3), path)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
