"""List the devices, the default first, and the installed plugins."""

from argparse import ArgumentParser, Namespace

from graphrt.cli.terminal import show, show_table


def add_arguments(parser: ArgumentParser) -> None:
    pass


def run(args: Namespace) -> None:
    from graphrt.plugins import STATUS
    from graphrt.runtime.devices import available

    rows = [(item.name, item.jax_devices[0].device_kind, ", then ".join(item.targets)) for item in available()]
    show_table([("device", "hardware", "kernels"), *rows])
    if STATUS:
        show()
        show_table(
            [("plugin", "state"), *((name, f"failed: {why}" if why else "loaded") for name, why in STATUS.items())]
        )
