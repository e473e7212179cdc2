"""The best paths through a search."""

from graphrt.convert.onnx.ops import Value, Writer, writes


@writes("trace_beams")
def write_trace_beams(g: Writer, ids: Value, parents: Value) -> Value:
    def step(number: Value, beams: Value) -> list[Value]:
        return [g.op("gather_elements", part.take(-1 - number), beams, axis=1) for part in (parents, ids)]

    last = parents.like(g.count(ids.dim(2))).expand(ids.dims(1))
    return g.op("flip", g.repeat(ids.dim(0), [last], step)[1], axes=[0])


@writes("viterbi")
def write_viterbi(
    g: Writer, emissions: Value, transitions: Value, lengths: Value, *, bounded: bool
) -> tuple[Value, Value]:
    tags, rows = g.count(emissions.dim(2)), emissions.move_axis(1, 0)
    live = g.count(rows.dim(0)).unsqueeze(1, 2) < lengths.cast("int64").unsqueeze(1)

    def forward(number: Value, best: Value) -> list[Value]:
        totals, moves = best.unsqueeze(2) + transitions, live.take(number) & (number > 0)
        best = moves.choose(totals.reduce("max", 1) + rows.take(number), best)
        return [best, moves.choose(g.op("argmax", totals, axis=1), tags)]

    first = rows.take(0) + transitions.take(-1) if bounded else rows.take(0)
    best, parents = g.repeat(rows.dim(0), [first], forward)
    best = best + transitions.take(-2) if bounded else best
    paths = live.choose(g.op("trace_beams", tags.expand(parents.dims()), parents), 0)
    ends = g.op("argmax", best, axis=1, keepdims=True).expand(rows.dim(0), 1, 1)
    return best.reduce("max", 1), g.op("gather_elements", paths, ends, axis=2).squeeze(2).transpose(1, 0)
