"""Results as Markdown tables and a chart. A table goes between `<!-- bench: NAME -->` and `<!-- end -->`."""

import platform
import re
import statistics
import subprocess
from collections.abc import Iterable, Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from tools.bench.decoders import STEPS
from tools.bench.engines import THREADS
from tools.bench.measure import RIVALS
from tools.bench.workloads import HEADLINE

Rows = dict[str, dict[str, Any]]  # Workload -> engine -> figures. The first engine is the reference.


def tables(results: dict[str, Rows]) -> dict[str, str]:
    inference = results["inference"]
    return {
        "speed": _speed(inference),
        "streams": _streams(results["streams"]),
        "start": _start(inference),
        "endurance": markdown(
            ["workload", "resident after a tenth", "resident after all"],
            (
                [title, f"{row['before']:.1f} MB", f"{row['after']:.1f} MB"]
                for title, row in results["endurance"].items()
            ),
        ),
        "decoders": _decoders(results["decoders"]),
        "decoders' memory": _decoders_memory(results["decoders"]),
        "bfloat16": _bfloat16(inference | {f"{title}, a step": row for title, row in results["training"].items()}),
        "training": _training(results["training"]),
    }


def write(results: dict[str, Rows], page: Path, paddle_python: str) -> None:
    put_tables(tables(results) | {"machine": _machine(paddle_python)}, page)
    _chart(results["inference"], page.with_suffix(".svg"))


def put_tables(named: dict[str, str], page: Path) -> None:
    text = page.read_text()
    for name, table in named.items():
        start = f"<!-- bench: {name} -->\n"
        before, after = text.split(start)
        text = f"{before}{start}{table}\n{after[after.index('<!-- end -->') :]}"
    page.write_text(text)


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = list(rows)
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *body] if body else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _ms(figures: dict[str, float]) -> str:
    return f"{figures['seconds'] * 1e3:.{1 if figures['seconds'] > 0.01 else 2}f} ms"


def _peer(row: dict[str, Any]) -> dict[str, float]:
    return next(iter(row.values()))


def _to_faster(figures: dict[str, float]) -> float:
    """The time as a multiple of the faster peer's."""
    return max(figures["ratio"], figures.get("to OpenVINO", 0))


def _speed(rows: Rows) -> str:
    """The headline workloads come first, and their mean right after them."""

    def line(title: str, row: dict[str, Any]) -> list[str]:
        ours, times = row["graphrt"], (row["graphrt"], _peer(row), row.get("OpenVINO"))
        ratios = (
            _to_faster(ours),
            "compiled" in row and _to_faster(row["compiled"]),
            row.get("control", {}).get("ratio"),
        )
        cells = [*(_ms(side) if side else "" for side in times), *(f"{n:.2f}" if n else "" for n in ratios)]
        return [title, *cells, f"{ours['share']:.0%}", f"{ours['error']:.0e}"]

    lines = [line(*item) for item in rows.items()]
    if counted := [_to_faster(rows[item.title]["graphrt"]) for item in HEADLINE if item.title in rows]:
        mean = f"**{statistics.geometric_mean(counted):.2f}**"
        lines.insert(len(counted), [f"**geometric mean of these {len(counted)}**", "", "", "", mean, "", "", "", ""])
    header = ["graphrt", "peer", "OpenVINO", "graphrt / the faster", "compiled / the faster", "control"]
    return markdown(["workload", *header, "share of peak", "difference"], lines)


def _streams(rows: Rows) -> str:
    def line(title: str, row: dict[str, Any]) -> list[str]:
        ours, peer = row["graphrt"], _peer(row)
        times = f"{ours['seconds']:.2f} s", f"{peer['seconds']:.2f} s", f"{ours['ratio']:.2f}"
        return [title, *times, f"{ours['peak']:.0f} MB", f"{peer['peak']:.0f} MB", f"{ours['peak'] / peer['peak']:.2f}"]

    header = ["workload", "graphrt", "onnxruntime", "time ratio", "graphrt's memory", "onnxruntime's", "memory ratio"]
    return markdown(header, (line(*item) for item in rows.items()))


def _start(rows: Rows) -> str:
    def line(title: str, row: dict[str, Any]) -> list[str]:
        figures = [row.get(engine) for engine in ("graphrt", next(iter(row)), "OpenVINO", "compiled")]
        cells = [f"{item['first']:.2f} s, {item['peak']:.0f} MB" if item else "" for item in figures]
        return [title, f"{row['graphrt']['weights']:.0f} MB", *cells]

    return markdown(
        ["workload", "weights", "graphrt", "peer", "OpenVINO", "compiled"], (line(*item) for item in rows.items())
    )


def _decoders(rows: Rows) -> str:
    def line(title: str, row: dict[str, Any]) -> list[str]:
        ours, cells = row["graphrt"], [title]
        for part in ("prompt", "token"):
            cells += [
                *(_ms({"seconds": side[part]}) for side in (ours, _peer(row))),
                f"{ours[f'{part} ratio']:.2f}",
            ]
        control = ", ".join(
            f"{row['control'][f'{part} ratio']:.2f}" for part in ("prompt", "token") if "control" in row
        )
        return [*cells, control, f"{ours['same']} of {STEPS + 1}"]

    header = ["prompt", "onnxruntime's", "ratio", "a token", "onnxruntime's", "ratio", "control", "same tokens"]
    return markdown(["decoder", *header], (line(*item) for item in rows.items()))


def _decoders_memory(rows: Rows) -> str:
    def line(title: str, row: dict[str, Any]) -> list[str]:
        ours = row["graphrt"]
        share = ours["read"] / 1e3 / ours["token"] / ours["bandwidth"]
        speed = f"{ours['read']:.0f} MB", f"{share:.0%} of {ours['bandwidth']:.0f} GB/s"
        peaks = (f"{side['peak'] / ours['weights']:.2f}" for side in (ours, _peer(row)))
        return [title, *speed, f"{ours['weights']:.0f} MB", f"{ours['peak']:.0f} MB", *peaks]

    header = ["read for a token", "share of bandwidth", "on disk", "peak memory", "peak / disk", "onnxruntime's"]
    return markdown(["decoder", *header], (line(*item) for item in rows.items()))


def _bfloat16(rows: Rows) -> str:
    """Calls, and then training steps. The peer's bfloat16 is run only on a processor with a unit for it."""

    def errors(side: dict[str, float]) -> str:
        return f"{side['error']:.1e}, {side['rms']:.1e}"

    def line(title: str, half: Any, peer: Any) -> list[str]:
        cells = [title, _ms(half), f"{half['to float32']:.2f}", errors(half)]
        return cells + ([f"{half['to its peer']:.2f}", errors(peer)] if peer else [])

    sides = [(engine, rivals["to its peer"]) for engine, rivals in RIVALS.items()]
    lines = [line(title, *map(row.get, names)) for title, row in rows.items() for names in sides if names[0] in row]
    header = ["workload", "bfloat16", "/ float32", "differences", "/ the peer's bfloat16", "its differences"]
    return markdown(header[: max(map(len, lines), default=0)], lines)


def _training(rows: Rows) -> str:
    def line(title: str, row: dict[str, Any]) -> list[str]:
        ours = row["graphrt gradient"]
        return [
            title,
            _ms(ours),
            _ms(_peer(row)),
            f"{ours['ratio']:.2f}",
            f"{ours['peak']:.0f} MB",
            f"{_peer(row)['peak']:.0f} MB",
            f"{ours['error']:.0e}",
            f"{ours['first']:.0f} s",
        ]

    lines = [line(*item) for item in rows.items()]
    if lines:
        mean = statistics.geometric_mean(row["graphrt gradient"]["ratio"] for row in rows.values())
        lines.append(["**geometric mean**", "", "", f"**{mean:.2f}**", "", "", "", ""])
    header = ["graphrt", "PyTorch", "graphrt / PyTorch", "graphrt's memory", "PyTorch's", "difference", "first step"]
    return markdown(["workload", *header], lines)


def _machine(paddle_python: str) -> str:
    info = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.M))
    cpu = f"{info['model name']} (family {info['cpu family']}, model {info['model']})" if info else platform.machine()
    versions = [f"Python {platform.python_version()}"]
    for package in ("jax", "onnxruntime", "openvino", "torch"):
        try:
            versions.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            continue
    if paddle_python:
        ask = "from importlib.metadata import version; print('paddlepaddle', version('paddlepaddle'))"
        versions.append(subprocess.check_output([paddle_python, "-c", ask], text=True).strip())
    return f"Measured on {THREADS} cores of an {cpu}, with {', '.join(versions)}."


def _chart(rows: Rows, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.55 * len(rows) + 1.2), layout="constrained")
    axes = figure.subplots()
    series = {"graphrt": ("graphrt", "#1f6fb2"), "compiled": ("graphrt, compiled", "#9ecae9")}
    for index, (engine, (label, colour)) in enumerate((series | {"OpenVINO": ("OpenVINO", "#b5b5b5")}).items()):
        bars = {at + (index - 1) * 0.27: row[engine]["ratio"] for at, row in enumerate(rows.values()) if engine in row}
        drawn = axes.barh(list(bars), list(bars.values()), 0.27, label=label, color=colour)
        axes.bar_label(drawn, fmt="%.1f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=1, zorder=0)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    axes.set_xlabel("time as a multiple of onnxruntime's, or of Paddle Inference's (shorter is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "graphrt"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
