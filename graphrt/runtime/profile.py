"""Where a run's time goes, by the source model's own op names.

The model runs as it normally does, optimised and fused. Under the direct executor each step is timed. The compiled one
runs under JAX's profiler, and each XLA kernel is charged to the op that gave it its matrix product or convolution, or
else its result. Of kernels that overlap, the later one gets the time.
"""

import itertools
import math
import re
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from graphrt.cpu.emitted.epilogue import links_of
from graphrt.errors import GraphrtError
from graphrt.extras import jax
from graphrt.ir import Op, Program
from graphrt.ir.schema import SIGNATURES
from graphrt.runtime.direct.timing import Timers
from graphrt.runtime.dispatch import Env
from graphrt.runtime.exact import exact
from graphrt.runtime.inputs import check_inputs, check_params
from graphrt.runtime.plan import Options, Plan, plan_for

Place = tuple[str, str]  # An executable, and a kernel in it.
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = ")
_LABEL = re.compile(r'op_name="[^"]*?\bop(\d+)_')


class Row(NamedTuple):
    origin: str
    kind: str
    seconds: float
    flops: float = 0  # These two are known only under the direct executor.
    shapes: str = ""


class Profile(NamedTuple):
    wall: float  # Seconds per run. What the rows leave of it went to dispatch and host steps.
    rows: list[Row]  # Seconds per run, the slowest first.


def profile(
    program: Program,
    params: Mapping[str, Any],
    options: Options,
    inputs: Mapping[str, Any],
    runs: int = 10,
    threads: int | None = None,
) -> Profile:
    if runs < 1:
        raise GraphrtError(f"A profile needs at least one run, not {runs}.")
    plan = plan_for(program, inputs, None, options, training=False)
    values, weights = check_inputs(plan.source.inputs, inputs), check_params(plan.source.params, params)
    return _direct(plan, weights, values, runs, threads) if plan.direct else _compiled(plan, weights, values, runs)


def _direct(plan: Plan, params: Env, values: Env, runs: int, threads: int | None) -> Profile:
    bound = plan.bind(params, timers := Timers())
    bound.run(values, 0, None, threads)
    timers.counting, start = False, time.perf_counter()
    for _ in range(runs):
        bound.run(values, 0, None, threads)
    wall = (time.perf_counter() - start) / runs
    rows = [
        Row(
            t.op.origin or next(iter(t.op.outputs), ""),
            _kind(t.op) + " (NumPy)" * (not t.is_native),
            t.seconds / runs,
            t.flops,
            t.shapes,
        )
        for t in timers.all
    ]
    return Profile(wall, sorted(rows, key=lambda row: -row.seconds))


def _kind(op: Op) -> str:
    """A fused product is named first: the casts and the concatenation before it only say how it reads its operands."""
    if op.kind != "_fused":
        return op.kind.lstrip("_")
    links = links_of(op.attrs["body"])
    return "+".join(_kind(part) if part.kind == "_fused" else part.kind for part in links[links[0].kind == "concat" :])


@exact
def _compiled(plan: Plan, params: Env, values: Env, runs: int) -> Profile:
    from graphrt.runtime.compiled.driver import Driver

    ranked = sorted(plan.source.walk(), key=lambda op: SIGNATURES[op.kind].product)  # A node's product names it.
    source_kinds = {op.origin: op.kind for op in ranked if op.origin and op.kind != "identity"}
    owners: dict[Place, tuple[str, str]] = {}

    def on_compile(compiled: Program, executable: Any) -> None:
        for place, position in _positions(executable.as_text()):
            op = compiled.ops[position]
            owners[place] = op.origin or op.outputs[0], source_kinds.get(op.origin, op.kind)

    driver = Driver(plan.drivers[1].program, plan.compiler._replace(persistent=False, on_compile=on_compile))
    weights = plan.prepare(plan.options.device.place(params))

    def run(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            jax.block_until_ready(plan.run(driver, dict(values), weights, 0, None, watch=False))
        return (time.perf_counter() - start) / count

    run(2)
    settings = jax.profiler.ProfileOptions()
    settings.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=settings):
            wall = run(runs)
        spans = list(_spans(next(Path(folder).rglob("*.xplane.pb"))))
    totals: Counter[tuple[str, str]] = Counter()
    for place, nanoseconds in _shared(spans).items():
        totals[owners.get(place, ("(copies added by XLA)", "copy"))] += nanoseconds
    return Profile(wall, [Row(*owner, total / runs / 1e9) for owner, total in totals.most_common()])


def _positions(hlo: str) -> Iterator[tuple[Place, int]]:
    """Each kernel of an executable, with the position of the op that it is charged to."""
    module = hlo.split(maxsplit=2)[1].rstrip(",")
    heaviest: dict[str, tuple[bool, int]] = {}  # Per fused computation: (whether it is a product, the op's position).
    computation = ""
    for line in hlo.splitlines():
        if not (instruction := _INSTRUCTION.match(line)):
            computation = line.partition(" ")[0]
            continue
        label, called = _LABEL.search(line), re.search(r"calls=(%[\w.-]+)", line)
        own = (" dot(" in line or " convolution(" in line, int(label[1])) if label else None
        inner = heaviest.get(called[1]) if called else None
        if owner := inner if inner and (inner[0] or not own) else own:
            yield (module, instruction[1]), owner[1]
            if owner[0] or not heaviest.get(computation, (False,))[0]:
                heaviest[computation] = owner


def _spans(path: Path) -> Iterator[tuple[float, float, Place]]:
    """When each kernel ran. One that is spread over threads ends with an event of its own."""
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    events = sorted((e for plane in planes for line in plane.lines for e in line.events), key=lambda e: e.start_ns)
    started: dict[str, tuple[float, float, Place]] = {}
    for event in events:
        stats = dict(event.stats)
        if "hlo_op" in stats:
            if event.name in started:
                yield started[event.name]
            started[event.name] = event.start_ns, event.end_ns, (stats.get("hlo_module", ""), stats["hlo_op"])
        elif (name := event.name.removeprefix("end: ")) in started:
            start, end, place = started.pop(name)
            yield start, max(end, event.start_ns), place
    yield from started.values()


def _shared(spans: list[tuple[float, float, Place]]) -> Counter[Place]:
    """A span may last through the kernels that its thread goes on to, so it is cut where the next one starts."""
    totals: Counter[Place] = Counter()
    for (start, end, place), (following, *_) in itertools.pairwise([*sorted(spans), (math.inf, 0, ("", ""))]):
        totals[place] += round(min(end, following) - start)
    return totals
