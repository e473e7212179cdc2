"""Making, rearranging and indexing tensors."""

import numpy as np
import paddle
import paddle.nn.functional as F
from case import LEGACY, bools, case, constant, either, floats, given, ints, network, raw
from paddle import _C_ops

NORMS = ("backward", "ortho", "forward")


@case(floats(-2, 3), given([4], "int32"), ints(-5, high=4), floats(1))
def creation(x, n, ids, value):
    batch = paddle.shape(x)[0]
    return [
        [
            paddle.full([2, 3], 1.5),
            paddle.full([batch, 2], 7, "int64"),
            paddle.full([n], value),
            paddle.ones([], "bool"),
        ],
        [paddle.full([2], -float("inf")), paddle.full([1], 2**40 + 1, "int64"), paddle.zeros([20, 20])],
        [paddle.full_like(x, 3), paddle.zeros_like(x, "int32"), paddle.ones_like(ids), paddle.full_like(ids, -2)],
        [
            paddle.shape(paddle.empty([batch, 2])),
            paddle.shape(paddle.empty_like(x)),
            paddle.numel(x),
            paddle.is_empty(x),
        ],
        [constant([[1.5, 2]], "float32"), constant([1, -2], "int32"), constant([True, False], "bool"), constant([3])],
        [
            paddle.arange(5),
            paddle.arange(1, n, dtype="int32"),
            paddle.arange(0, 1, 0.3, "float32"),
            paddle.arange(batch),
        ],
        [
            paddle.linspace(0, 1, 7),
            paddle.linspace(-3, 9, n),
            paddle.linspace(2, 5, 1),
            paddle.linspace(0, 10, 4, "int32"),
        ],
        [paddle.eye(3), paddle.eye(2, 4, "int64"), paddle.meshgrid(x[0], x[:, 0]), F.one_hot(ids, 4)],
        [F.sequence_mask(ids), F.sequence_mask(ids, 6, "float32"), F.sequence_mask(ids, n, "bool")],
    ]


@case(floats(-2, 3))
def random_numbers(x):
    """The numbers differ from Paddle's, so their statistics are compared, rounded."""
    size = [paddle.shape(x)[0], 50000]
    draws = [
        paddle.uniform(size, min=1, max=13),
        paddle.normal(3.0, 2.0, size),
        paddle.randint(2, 9, size).astype("float32"),
    ]
    weights = paddle.tile(constant([[1, 0, 3, 0]], "float32"), [50000, 1])
    draws += [paddle.bernoulli(weights / 4) * 4]
    draws += [paddle.multinomial(weights, 1, replacement).astype("float32") * 2 for replacement in (False, True)]
    return [[y.mean().round(), y.var().round() if i else y.max().round()] for i, y in enumerate(draws)]


@case(floats(-2, 1, 6, 4), given([2, 1, 3, 1, 2, 0], "int32"), floats(4))
def rearranging(x, counts, v):
    batch = paddle.shape(x)[0]
    return [
        [
            x.reshape([0, -1, 2]),
            x.reshape([batch, 3, -1]),
            x.reshape(paddle.shape(x)[::-1]),
            x.flatten(),
            x.flatten(1, 2),
        ],
        [x.squeeze(), x.squeeze(1), x.squeeze([1, 2]), x.unsqueeze(-1), x.unsqueeze([3, 0]), v.unsqueeze([-1, -1, 1])],
        [x.transpose([3, 0, 2, 1]), x.expand([3, -1, 5, -1, -1]), v.expand([batch, 4]), v.expand_as(x)],
        [x.tile([2, 1]), v.tile([batch, 2]), paddle.broadcast_tensors([x[0], v]), paddle.shape(x)],
        [
            paddle.concat([x, x * 2], -1),
            paddle.stack([x, x], 2),
            paddle.split(x, 3, 2),
            paddle.split(x, [1, -1, 2], -2),
        ],
        [paddle.split(x, [batch, -1], 2), paddle.unstack(x, 3), paddle.unbind(x, -2), paddle.chunk(x, 2, -1)],
        [
            x.flip([0, -1]),
            x.roll(3),
            x.roll([1, -2], [2, 3]),
            x.repeat_interleave(2, 3),
            x.repeat_interleave(counts, 2),
        ],
        [paddle.crop(x, [1, 1, 3, -1], [1, 0, 2, 1]), F.pad(x, [1, 0, 0, 2, 0, 0, 1, 1], value=2.0)],
        [
            F.pad(x.reshape([-1, 3, 4, 4]), [1, 2, 2, 0], mode, 1.5, layout)
            for mode in ("constant", "reflect", "replicate", "circular")
            for layout in ("NCHW", "NHWC")
        ],
        F.pad(x, counts[:4]),
    ]


@case(floats(-2, 1, 6, 4), ints(3, 1, high=5), floats(5, 2), only="legacy")
def legacy_rearranging(x, ids, table):
    return [
        raw("flatten2", {"X": x}, "Out XShape", axis=2)[0],
        [raw("expand", {"X": x}, expand_times=[1, 2, 1, 2]), raw("reverse", {"X": x}, axis=[2])],
        [raw("reshape", {"X": x}, shape=[0, -1])],
        [raw("transpose", {"X": x}, axis=[1, 0, 3, 2]), raw("lookup_table", {"W": table, "Ids": ids}, padding_idx=2)],
        raw("fill_constant_batch_size_like", {"Input": x}, shape=[3, -1], value=2.0, output_dim_idx=1, dtype=5),
    ]


@case(floats(-2, 1, 6, 4), only="pir")
def pir_rearranging(x):
    return [
        _C_ops.full_batch_size_like(x, [3, -1], paddle.float32, 2.0, 0, 1, paddle.CPUPlace()),
        [_C_ops.shape(x), _C_ops.fill(x, 3.0)],
    ]


@case(floats(-5, 4, 3), ints(3, high=4), ints(-5, 2, 3, high=4), floats(3, 4, 3), ints(6, 2, high=4), bools(-5, 4))
def gathering(x, rows, along, updates, points, mask):
    unique_along = paddle.argsort(x, 1)[:, :2]
    reductions = ("add", "mul", "amax", "amin", "mean")
    return [
        [paddle.gather(x, rows), paddle.gather(x, rows, 1), paddle.gather(x, rows[0]), paddle.gather(x, rows[:, None])],
        [paddle.index_select(x, rows, 1), paddle.gather_nd(x, points), paddle.index_sample(x[:, :, 0], along[:, 0])],
        [paddle.take_along_axis(x, along, 1), F.embedding(along, x[0]), F.embedding(along, x[0], padding_idx=2)],
        [paddle.scatter(x, rows, updates), paddle.scatter(x, rows, updates, overwrite=False)],
        [paddle.scatter_nd_add(x, points[:3], updates[:, 0]), paddle.scatter_nd(points[:3], updates[:, 0], [4, 4, 3])],
        [
            paddle.index_add(x, rows, 0, updates),
            paddle.put_along_axis(x, unique_along, x[:, :2] * 2, 1, broadcast=False),
        ],
        [paddle.put_along_axis(x, along, x[:, 2:], 1, how, own, False) for how in reductions for own in (True, False)],
        [paddle.index_put(x, (rows, rows), updates[:, 0], True), paddle.index_put(x, (mask,), x[0, 0])],
        [paddle.nonzero(mask), paddle.masked_select(x, x > 0), paddle.unique(along, True, True, True)],
        [
            paddle.unique(points, axis=0),
            paddle.searchsorted(x.sort(-1), x),
            paddle.bucketize(x, x[0, 0].sort(), True, True),
        ],
        F.gather_tree(along + 10, along % 3),
    ]


@case(floats(-5, 6, 7), given(2, "int64"), given([-1], "int64"))
def slicing(x, i, last):
    return [
        [
            x[1],
            x[-1],
            x[:, 1:4],
            x[..., -3:],
            x[1:100, :, 2],
            x[0, 0, 0],
            x[:, None, 2],
            x[i],
            x[:, i, 1:],
            x[i, i + 1],
        ],
        [x[::2], x[::-1], x[:, 4:1:-1], x[:, -1::-2], x[:, :-3:-1], x[:, 1:-1:3, 0], x[i:], x[:, : i + 2]],
        [x[last[0]], paddle.slice(x, [0, 2], [-100, i], [2, 1000]), paddle.strided_slice(x, [1], [5], [0], [-2])],
        paddle.strided_slice(x, [1], [5], [-1], [-2]) if LEGACY else x[:, 5:-100:-2],
    ]


@network(floats(-5, 6, 7), ints(3, high=5), bools(-5, 6), given(2, "int64"))
class Indexing(paddle.nn.Layer):
    def forward(self, x, rows, mask, i):
        return [x[rows], x[:, rows], x[rows, rows], x[rows, :, rows], x[mask], x[x > 1], x[[0, 2], 1:], x[i, rows]]


@network(floats(-5, 6, 7), given([3, 0], "int64"), bools(-5, 6), given(2, "int64"))
class Assignment(paddle.nn.Layer):
    def forward(self, x, rows, mask, i):
        everything, s = slice(None), np.s_
        return [
            [assigned(x, 1, 3.0), assigned(x, s[:, 1:4], x[:, :3]), assigned(x, s[:, -1], x[:, 0])],
            [
                assigned(x, s[::2, :, ::-3], x[0, :, :3]),
                assigned(x, s[:, ::-1], x),
                assigned(x, s[:, None, 2], x[:, :1]),
            ],
            [assigned(x, (everything, i), x[:, 0]), assigned(x, (i, slice(1, 3), i + 1), x[0, 0, :2])],
            [assigned(x, (slice(i, None), slice(i)), 2), assigned(x, s[..., 0], np.arange(6, dtype="float32"))],
            [assigned(x, rows, x[:2]), assigned(x, (everything, rows), 1.0), assigned(x, (rows, rows), x[0, :2])],
            [assigned(x, mask, 0.0), assigned(x, x > 0, -float("inf"))],
        ]


def assigned(x, key, value):
    y = x + 1
    y[key] = value
    return y


@network(floats(-3, 4), gradients=False)
class InPlace(paddle.nn.Layer):
    def forward(self, x):
        y = x * 2
        before = y + 1
        y = F.relu_(y.add_(x).scale_(0.5, -0.2)).clip_(0.1, 1.5).sqrt_()
        z = y.clone().exp_()
        paddle.assign(before * 3, y)
        return before, y, z


@case(floats(-3, 4), only="pir")
def overwriting(x):
    y = x * 2
    before = y + 1
    _C_ops.add_(_C_ops.relu_(y), x)
    _C_ops.tanh_(y)
    z = x + 1
    _C_ops.assign_out_(y * y, z)
    return [before, y, z, _C_ops.reshape_(x - 1, [-1, 2])]


@case(floats(-2, 6, 8), ints(-9, high=4), floats(-9), given([6, 3], "int64", (-2,)))
def searching(x, ids, weights, lengths):
    return [
        [paddle.bincount(ids), paddle.bincount(ids, weights, 7), paddle.unique_consecutive(ids % 2, True, True)],
        paddle.unique_consecutive((x[0, :, :2] > 0).astype("int32"), True, True, 0),
        [paddle.text.viterbi_decode(x, paddle.matmul(x[0], x[1], True), lengths, bounded) for bounded in (False, True)],
        [paddle.equal_all(ids, other) for other in (ids + 0, ids % 2, ids[1:])],
        [paddle.diag_embed(x[0]), paddle.diag_embed(x[0], -1, 2, 0), paddle.kron(x, x[0, :2, :3])],
        [
            F.label_smooth(x),
            F.label_smooth(x, x[:1, 0], 0.3),
            F.cross_entropy(x[0], ids[:6], ignore_index=1, reduction="none"),
        ],
        [F.cross_entropy(x, F.softmax(x * x), soft_label=True), paddle.static.Print(x + 1, summarize=1)],
        [] if LEGACY else [ids << ids, (ids - 9) >> ids, paddle.range(0, 1, 0.25), _C_ops.mean_all(x)],
    ]


@case(floats(2, 6, 9))
def spectra(x):
    fft, z = paddle.fft, paddle.complex(x, x * x)
    return [
        [[fft.rfft2(x, norm=norm), fft.fft(x, axis=1, norm=norm), fft.ihfft(x, norm=norm)] for norm in NORMS],
        [[fft.fft2(z, norm=norm), fft.ifft(z, norm=norm), fft.irfft2(z, norm=norm)] for norm in NORMS],
        [fft.irfft(z, 17), paddle.angle(z), paddle.signal.frame(x, 4, 2), paddle.signal.frame(x[0], 3, 2, 0)],
    ]


@case(floats(3, 4, 5), floats(3, 4, 5, low=0.1, high=0.9))
def composites(x, p):
    """Functions that Paddle builds from several ops, or from other ops in each version."""
    heads = x.unsqueeze(2)
    return [
        [paddle.median(x, 1), paddle.median(x), paddle.nansum(x, 1), paddle.nanmean(x), paddle.count_nonzero(x > 0)],
        [paddle.tensordot(x, p, [[1, 2], [1, 2]]), paddle.inner(x[0], p[0]), paddle.cdist(x, p), paddle.diff(x)],
        [paddle.moveaxis(x, 0, 2), paddle.rot90(x, 1, [1, 2]), x.T, paddle.unflatten(x, 1, [2, 2]), paddle.frac(x)],
        [paddle.take(x, constant([0, 7])), paddle.index_fill(x, constant([1]), 1, 2.0), paddle.logaddexp(x, p)],
        [F.pairwise_distance(x[0], p[0]), F.zeropad2d(heads, [1, 0, 0, 2]), paddle.rank(x), paddle.deg2rad(x)],
        [
            paddle.logcumsumexp(x, 1),
            paddle.logcumsumexp(x),
            paddle.multiplex([x, p], (x[:, :1, 0] > 0).astype("int32")),
        ],
        [] if LEGACY else [F.scaled_dot_product_attention(heads, heads, heads, is_causal=True, training=False)],
        [] if LEGACY else [paddle.isin(x.round(), p.round()), paddle.masked_scatter(x, x > 0, p)],
    ]


@case(floats(-3, 6), floats(-3, 6), only="legacy")
def partial_rows(x, y):
    spans = [{"start_index": 1, "length": 2}, {"start_index": 2, "length": -1}]
    return [raw(name, {"X": [x, y]}, **span) for name in ("partial_concat", "partial_sum") for span in spans]


@case(floats(-2, 40), floats(8, low=0.5), floats(3, 4, 5))
def signals(x, window, y):
    fft, signal, z = paddle.fft, paddle.signal, paddle.complex(y, y * y)
    spectra = [signal.stft(x, 8, 2), signal.stft(x, 8, 3, center=False, normalized=True, onesided=False)]
    return [
        [spectra, signal.istft(spectra[0] * spectra[0], 8, 2, length=33)],
        signal.istft(spectra[1], 8, 3, center=False, normalized=True, onesided=False),
        [signal.overlap_add(w, hop, axis) for w in (y, y[0], y.astype("int64")) for hop, axis in ((2, -1), (3, 0))],
        [[fft.hfft(z, 7, 1, norm), fft.hfft2(z, norm=norm), fft.ihfft2(y, norm=norm)] for norm in NORMS],
        [
            either(
                "stft", {"X": x, "Window": window}, "Out:complex64", n_fft=8, hop_length=3, normalized=n, onesided=True
            )
            for n in (False, True)
        ],
    ]


@case(ints(-3, 5, low=-20, high=20), ints(-3, 4, high=5), ints(-3, 4, low=-20, high=20), given([2, 0], "int64"))
def integer_scatters(x, places, values, rows):
    return [
        [paddle.put_along_axis(x, places, values, 1, "mean", own, False) for own in (True, False)],
        [paddle.scatter(x, rows, x * 2, overwrite) for overwrite in (True, False) if not LEGACY],
        paddle.scatter(x, rows[0], x[1]),
    ]


@case(floats(-3, 5, 4), floats(2, 2, 3), given([1, 2, 0], "int32"))
def cropping(x, like, offsets):
    return [
        [
            paddle.crop(x, [2, -1, 3]),
            paddle.crop(x, paddle.shape(like), offsets),
            paddle.crop(x, [1, offsets[1:2], -1], offsets),
        ],
        [
            raw("crop", {"X": x, "Y": like}, offsets=[1, 0, 1]),
            raw("crop", {"X": x, "Offsets": offsets}, shape=[2, 3, 1]),
            raw("crop", {"X": x}, shape=[-1, 2, 2], offsets=[0, 3, 1]),
        ]
        if LEGACY
        else [],
    ]
