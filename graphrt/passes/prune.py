"""Choose what a program takes and returns, and drop what that leaves unused."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from graphrt.errors import GraphrtError
from graphrt.ir import Output, Program
from graphrt.ir.schema import has_effects


def prune(program: Program) -> Program:
    """Keep what the outputs or effects need. Sub-programs are closed, so one backward sweep is enough."""
    live, kept = {output.value for output in program.outputs}, []
    for op in reversed(program.ops):
        if not live.isdisjoint(op.outputs) or has_effects(op):
            live.update(name for name in op.inputs if name)
            kept.append(op)
    return Program(
        tuple(item for item in program.inputs if item.name in live),
        tuple(item for item in program.params if item.name in live),
        tuple(reversed(kept)),
        program.outputs,
        tuple(item for item in program.overrides if item.name in live),
        program.metadata,
        program.about,
    )


def fetching(program: Program, names: Sequence[str]) -> Program:
    """Return `names` instead of the outputs. A name is an output's, or else any value's."""
    values = (*program.arguments, *(name for op in program.ops for name in op.outputs if name))
    known = {name: Output(name, name) for name in values} | {output.name: output for output in program.outputs}
    for name in names:
        if name not in known:
            import difflib

            close = difflib.get_close_matches(str(name), list(known)[:20_000], n=3)
            hint = f"Close names: {', '.join(map(repr, close))}." if close else "`print(program)` lists the names."
            raise GraphrtError(f"The program has no value named {name!r} to fetch. {hint}")
    return replace(program, outputs=tuple(known[name] for name in dict.fromkeys(names)))


def feeding(program: Program, names: Collection[str]) -> Program:
    """Turn the overrides in `names` into inputs, and fix the others."""
    if not program.overrides:
        return program
    return Program(
        program.inputs + tuple(item for item in program.overrides if item.name in names),
        tuple(param for param in program.params if param.name not in names),
        tuple(op for op in program.ops if not any(name in names for name in op.outputs)),
        program.outputs,
    )
