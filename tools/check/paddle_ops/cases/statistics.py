"""Orderings, segments, histograms, losses and linear systems."""

import itertools

import paddle
import paddle.nn.functional as F
from case import LEGACY, case, either, floats, given, ints, network, raw
from paddle import _C_ops, geometric

POOLS = ("sum", "mean", "max", "min")


@case(floats(-3, 9, 5), ints(-3, 14, low=-3, high=3))
def orderings(x, n):
    tied, gaps = paddle.round(x), paddle.sqrt(x + 1.7)
    return [
        [[f(tied, 1), f(gaps, -1, "int32"), f(n), f(n, 0)] for f in (paddle.cummax, paddle.cummin)],
        [paddle.mode(tied, 1), paddle.mode(x, 0, True), paddle.mode(n)],
        [] if LEGACY else [paddle.nanmedian(gaps, 1), paddle.nanmedian(gaps, [0, -1], True), paddle.nanmedian(gaps)],
        []
        if LEGACY
        else [paddle.nanmedian(gaps, -1, mode="min")[0], paddle.median(n, 1), paddle.median(n, 0, mode="min")],
        [paddle.tril_indices(4, 3, -1), paddle.tril_indices(2, 5, 1, "int32"), paddle.triu_indices(3, 4, 1)],
        [paddle.renorm(x, 2.0, 1, 4.5), paddle.renorm(x, 1.0, -1, 27.0), paddle.logspace(0, 3, 5, 2.0)],
        [either(name, {"X": x}) for name in ("l1_norm", "squared_l2_norm")],
        paddle.shard_index(paddle.abs(n).reshape([-1, 1]) * 3, 10, 3, 1),
    ]


@case(floats(-6, 9), ints(-6, 9, low=-20, high=20), floats(-6, 9, low=0))
def histograms(x, n, weights):
    tenths = paddle.round(x * 10) / 10  # Many lie on the edge of a bin.
    return [
        [paddle.histogram(y, *bins) for y in (x, tenths, n) for bins in ((7,), (20, -1, 1), (30, -3, 6))],
        [paddle.histogram(weights * 0 + 2, 5), paddle.histogram(paddle.log(x), 4, -2, 1)],
        []
        if LEGACY
        else [paddle.histogram(x, 6, -1.5, 0.5, w, density) for w in (None, weights) for density in (False, True)],
    ]


@case(
    floats(-7, 2, 3),
    ints(-7, 3, low=-20, high=20),
    given([1, 1, 1, 2, 4, 4, 5], "int32", (-7,)),
    ints(-9, high=7),
    ints(-9, high=5),
    floats(-9, 3),
)
def segments(x, n, ids, sources, targets, edges):
    return [
        [getattr(geometric, f"segment_{pool}")(y, ids) for pool in POOLS for y in (x, n)],
        [geometric.send_u_recv(y, sources, targets, pool, size) for pool in POOLS for y, size in ((x, None), (n, 5))],
        [
            geometric.send_ue_recv(x, edges, sources, targets, *how)
            for how in zip(("add", "sub", "mul", "div"), POOLS, strict=True)
        ],
        [geometric.send_uv(x, x[:, :1] + 3, sources, targets, how) for how in ("add", "mul")],
    ]


@case(floats(4, 5, 2, 3), ints(4, 2, 3, high=5), floats(5, low=0.1), floats(4, 5, 2, 3, low=0, high=1))
def losses(x, labels, weights, p):
    rows, first, sure = x[:, :, 0, 0], labels[:, 0, 0], paddle.round(p)
    reductions = ("none", "sum", "mean")
    return [
        [F.nll_loss(x, labels, w, 2, how) for w in (None, weights) for how in reductions],
        [
            F.nll_loss(rows, first, weights),
            F.nll_loss(rows, first * 0, ignore_index=0),
            F.nll_loss(x[..., 0], labels[..., 0]),
        ],
        [F.binary_cross_entropy(y, p, reduction="none") for y in (F.sigmoid(x), sure)],
        [F.binary_cross_entropy_with_logits(x, p, pos_weight=w, reduction="none") for w in (None, p + 1)],
        [
            either(
                "sigmoid_cross_entropy_with_logits",
                {"X": x, "Label": sure, "pos_weight": w},
                normalize=True,
                ignore_index=i,
            )
            for w, i in ((None, 0), (p + 1, -100))
        ],
        [F.kl_div(x, p * sure, how) for how in (*reductions, "batchmean")],
        [F.smooth_l1_loss(x, p, "none", 0.7), F.log_loss(p.reshape([-1, 1]), sure.reshape([-1, 1]))],
        either("hinge_loss", {"Logits": x.reshape([-1, 1]), "Labels": sure.reshape([-1, 1])}, "Loss"),
        [
            raw("cross_entropy", {"X": F.softmax(rows), "Label": first[:, None]}, "Y", ignore_index=2),
            raw("cross_entropy", {"X": F.softmax(x), "Label": p}, "Y", soft_label=True),
            raw("cross_entropy2", {"X": F.softmax(rows), "Label": first[:, None]}, "Y XShape MatchX")[0],
        ]
        if LEGACY
        else [F.kl_div(x, p, "none", True)],
    ]


@case(floats(2, 4, 4), floats(2, 4, 3), floats(4))
def systems(x, y, v):
    linalg, square = paddle.linalg, x + 3 * paddle.eye(4)
    flags = itertools.product((False, True), repeat=3)
    return [
        [linalg.solve(square, y), linalg.solve(square[0], v), linalg.solve(square[0], y)],
        [linalg.solve(square, v), linalg.solve(square, y[..., 0])],
        [linalg.triangular_solve(square, y, *chosen) for chosen in flags],
        [linalg.cholesky_solve(y, square, upper) for upper in (False, True)],
        [linalg.matrix_power(square, n) for n in (0, 1, 6, -3)],
        [linalg.multi_dot([x[0], y[0], y[1].t()]), linalg.multi_dot([v, x[0], x[1], v])],
        either("fill_diagonal_tensor", {"X": y, "Y": y[:, 0, :2]}, offset=1, dim1=1, dim2=2),
        [
            raw("minus", {"X": x, "Y": square}),
            raw("soft_relu", {"X": x}, threshold=1.0),
            raw("fill_zeros_like2", {"X": x}),
        ]
        if LEGACY
        else [
            [paddle.copysign(x, paddle.round(x * x[0]) * x), _C_ops.rint(x * 2), paddle.gammaln(square)],
            [_C_ops.variance(x, [1], True), _C_ops.reverse(x, [1, 2]), _C_ops.matmul_with_flatten(x, y[0], 2, 1)],
            _C_ops.fc(x, y[0], v[:3], 2, "relu", False),
        ],
    ]


@case(floats(-2, 3))
def random_choices(x):
    """As `random_numbers`. A class is drawn as often as its share of the softmax says."""
    logits = paddle.tile(paddle.log(paddle.to_tensor([[1.0], [3.0], [6.0]])), [paddle.shape(x)[0] - 1, 40000])
    hard, soft = F.gumbel_softmax(logits, 0.5, True, 0), F.gumbel_softmax(logits * 0, 4.0, axis=0)
    order = paddle.randperm(300)
    waits = (
        raw("exponential", {"X": logits}, **{"lambda": 0.25})[0] if LEGACY else _C_ops.exponential_(logits + 0, 0.25)
    )
    return [
        [(hard.mean(1) * 10).round(), hard.sum(0).max(), (soft.mean(1) * 9).round(), (soft.std() * 50).round()],
        [order.sort(), (order[1:] > order[:-1]).all(), waits.mean().round()],
    ]


@network(floats(-6, 5), given([0, 0, 2, 2, 2, 3], "int64", (-6,)))
class Statistics(paddle.nn.Layer):
    """For the gradients."""

    def forward(self, x, ids):
        square = x[:5] + 3 * paddle.eye(5)
        return [
            [getattr(geometric, f"segment_{pool}")(x, ids) for pool in POOLS],
            [paddle.cummax(x, 0)[0], paddle.mode(x)[0], F.nll_loss(x, ids), paddle.linalg.solve(square, x.t())],
            paddle.signal.overlap_add(x, 2),
        ]
