"""List the devices, the default first, then the native kernels' instruction set and the installed plugins."""

from argparse import ArgumentParser, Namespace

from graphrt.cli.terminal import counted, show, show_table


def add_arguments(parser: ArgumentParser) -> None:
    pass


def run(args: Namespace) -> None:
    from graphrt import native
    from graphrt.plugins import STATUS
    from graphrt.runtime.devices import available

    rows = [(item.name, item.jax_devices[0].device_kind, ", then ".join(item.targets)) for item in available()]
    show_table([("device", "hardware", "kernels"), *rows])
    show()
    if native.kernels:
        show(f"native kernels: {native.ISA} (of {', '.join(native.RUNNABLE)}), {counted(native.THREADS, 'thread')}")
    else:
        show(f"native kernels: {'turned off by GRAPHRT_ISA' if native.RUNNABLE else 'not built'}")
    if STATUS:
        show()
        show_table(
            [("plugin", "state"), *((name, f"failed: {why}" if why else "loaded") for name, why in STATUS.items())]
        )
