"""Small attention models, built the way PaddleClas, PaddleOCR, PaddleNLP and PaddleSpeech build theirs."""

import paddle
import paddle.nn.functional as F
from case import floats, given, ints, network
from paddle import nn


class Attention(nn.Layer):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(8, 1e-6), nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x, bias=None):
        qkv = self.qkv(self.norm(x)).reshape((0, -1, 3, 2, 4)).transpose((2, 0, 3, 1, 4))
        scores = (qkv[0] * 0.5).matmul(qkv[1].transpose((0, 1, 3, 2)))
        if bias is not None:
            scores += bias
        return x + F.gelu(self.out(F.softmax(scores).matmul(qkv[2]).transpose((0, 2, 1, 3)).reshape((0, -1, 8))))


@network(floats(-2, 3, -16, -24))
class VisionTransformer(nn.Layer):
    def __init__(self):
        super().__init__()
        self.patches, self.attention = nn.Conv2D(3, 8, 4, 4), Attention()
        self.token, self.places = self.create_parameter([1, 1, 8]), self.create_parameter([1, 8, 3, 3])

    def forward(self, x):
        y = self.patches(x)
        y = y + F.interpolate(self.places, paddle.shape(y)[2:], mode="bicubic")
        y = paddle.concat([self.token.expand((paddle.shape(x)[0], -1, -1)), y.flatten(2).transpose((0, 2, 1))], 1)
        y = self.attention(y)
        return F.normalize(y[:, 0] + y[:, 1:].mean(1)), (y - y.mean(1, True)) / y.std(1, keepdim=True)


@network(floats(1, -7, -6, 8))
class ShiftedWindows(nn.Layer):
    def __init__(self):
        super().__init__()
        self.attention, self.table = Attention(), self.create_parameter([49, 2])
        cells = paddle.stack(paddle.meshgrid([paddle.arange(4), paddle.arange(4)])).flatten(1)
        offsets = cells.unsqueeze(2) - cells.unsqueeze(1) + 3
        self.register_buffer("index", offsets[0] * 7 + offsets[1])

    def windows(self, x, channels):
        _, h, w, _ = x.shape
        return x.reshape([-1, h // 4, 4, w // 4, 4, channels]).transpose([0, 1, 3, 2, 4, 5]).reshape([-1, 16, channels])

    def forward(self, x):
        h, w = paddle.shape(x)[1], paddle.shape(x)[2]
        padding = paddle.stack([0 * w, (4 - w % 4) % 4, 0 * h, (4 - h % 4) % 4]).astype("int32")
        x = paddle.roll(F.pad(x, padding, data_format="NHWC"), (-2, -2), (1, 2))
        regions, count = paddle.zeros([1, paddle.shape(x)[1], paddle.shape(x)[2], 1]), 0
        for rows in (slice(0, -4), slice(-4, -2), slice(-2, None)):
            for columns in (slice(0, -4), slice(-4, -2), slice(-2, None)):
                regions[:, rows, columns, :] = count
                count += 1
        regions = self.windows(regions, 1)
        mask = -100.0 * (regions != regions.transpose([0, 2, 1])).astype("float32")
        bias = paddle.index_select(self.table, self.index.flatten()).reshape([16, 16, -1]).transpose([2, 0, 1])
        y = self.attention(self.windows(x, 8), bias.unsqueeze(0) + mask.unsqueeze(1)).reshape(paddle.shape(x))
        y = y[:, :h, :w, :]
        return y, y[:, 0::2, 1::2, :]


@network(floats(2, 3, 16, 32))
class Svtr(nn.Layer):
    """A spatial transformer, local and global mixing, and a CTC head."""

    def __init__(self):
        super().__init__()
        self.locate, self.stem, self.head = nn.Linear(3, 8), nn.Conv2D(3, 8, 3, 4, 1), nn.Linear(8, 11)
        self.local, self.whole = Attention(), Attention()
        places = paddle.arange(32)
        self.mask = paddle.where((places[:, None] - places).abs() < 5, 0.0, -float("inf")).astype("float32")[None, None]

    def forward(self, x):
        corners = paddle.to_tensor([[-1, -1, 1], [1, -1, 1], [-1, 1, 1], [1, 1, 1]], "float64")
        fit = paddle.inverse(corners.t() @ corners) @ corners.t()
        moved = self.locate(x.mean([2, 3])).reshape([-1, 4, 2]) * 0.3 + corners[:, :2].astype("float32")
        grid = F.affine_grid((fit.astype("float32") @ moved).transpose([0, 2, 1]), [2, 3, 16, 32])
        y = self.stem(F.grid_sample(x, grid)).flatten(2).transpose((0, 2, 1))
        y = self.whole(self.local(y, self.mask)).transpose([0, 2, 1]).reshape([0, 8, 4, 8])
        return F.softmax(self.head(F.avg_pool2d(y, [4, 1]).squeeze(2).transpose([0, 2, 1])), 2)


@network(floats(-2, 8, -3, -4))
class TableHead(nn.Layer):
    """As SLANet: an attending GRU cell reads its own last choice, until every row has ended."""

    def __init__(self):
        super().__init__()
        self.keys, self.query, self.score = (
            nn.Linear(8, 6, bias_attr=False),
            nn.Linear(6, 6),
            nn.Linear(6, 1, None, False),
        )
        self.cell, self.structure, self.place = nn.GRUCell(13, 6), nn.Linear(6, 5), nn.Linear(6, 4)

    def forward(self, x):
        batch = x.shape[0]
        x = x.reshape([x.shape[0], x.shape[1], -1]).transpose([0, 2, 1])
        hidden, last = paddle.zeros((batch, 6)), paddle.zeros([batch], "int32")
        structures, places = paddle.zeros((batch, 8, 5)), paddle.zeros((batch, 8, 4))
        ids, limit = paddle.zeros((batch, 8), "int64"), paddle.to_tensor(7)
        for i in range(limit + 1):
            shares = F.softmax(self.score(paddle.tanh(self.keys(x) + self.query(hidden).unsqueeze(1))), 1)
            context = paddle.mm(shares.transpose([0, 2, 1]), x).squeeze(1)
            _, hidden = self.cell(paddle.concat([context, F.one_hot(last, 5)], 1), hidden)
            step = self.structure(hidden)
            last = step.argmax(1, dtype="int32")
            structures[:, i, :], places[:, i, :], ids[:, i] = step, F.sigmoid(self.place(hidden)), last.astype("int64")
            if (ids == 4).any(-1).all():
                break
        return F.softmax(structures[:, : i + 1]), places[:, : i + 1]


@network(ints(-2, -9, high=12), ints(-2, -9, high=2))
class Ernie(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.kinds = nn.Embedding(12, 8, 0), nn.Embedding(16, 8), nn.Embedding(2, 8)
        self.norm, self.pool, self.span = nn.LayerNorm(8, 1e-12), nn.Linear(8, 8), nn.Linear(8, 2)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.1, "gelu", act_dropout=0), 2)

    def forward(self, ids, kinds):
        mask = paddle.unsqueeze((ids == 0).astype("float32") * -1e4, [1, 2])
        ones = paddle.ones(paddle.shape(ids), "int64")
        y = self.words(ids) + self.places(paddle.cumsum(ones, 1) - ones) + self.kinds(kinds)
        y = self.encoder(self.norm(y), mask)
        return paddle.tanh(self.pool(y[:, 0])), F.sigmoid(self.span(y)).transpose([2, 0, 1]).unstack(0)


@network(ints(-2, -3, low=1, high=12), given(7, "int64"))
class Generation(nn.Layer):
    """A decoder with rotary positions and a growing cache, in a greedy loop."""

    def __init__(self):
        super().__init__()
        self.words, self.qkv, self.up = nn.Embedding(12, 8), nn.Linear(8, 16), nn.Linear(8, 16)
        angles = paddle.outer(paddle.arange(16, dtype="float32"), 1 / 100 ** (paddle.arange(0, 4, 2, "float32") / 4))
        self.angles = paddle.concat([angles, angles], -1)[None, :, None]

    def step(self, ids, keys, values):
        x, start = self.words(ids), paddle.shape(keys)[1]
        y = self.qkv(x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)).reshape([0, 0, 4, 4])
        angles = self.angles[:, start : start + paddle.shape(ids)[1]]
        turned = y * angles.cos() + paddle.concat([-y[..., 2:], y[..., :2]], -1) * angles.sin()
        keys, values = paddle.concat([keys, turned[:, :, 2:3]], 1), paddle.concat([values, y[:, :, 3:]], 1)
        scores = paddle.einsum("bqhd,bkhd->bhqk", turned[:, :, :2], keys.tile([1, 1, 2, 1]))
        allowed = paddle.arange(paddle.shape(keys)[1]) <= paddle.arange(start, paddle.shape(keys)[1]).unsqueeze(1)
        scores = paddle.where(allowed, scores, paddle.full_like(scores, paddle.finfo(paddle.float32).min))
        mixed = (F.softmax(scores) @ values.transpose([0, 2, 1, 3])).transpose([0, 2, 1, 3]).flatten(2)
        gate, up = self.up(x + mixed)[:, -1].chunk(2, -1)
        return F.log_softmax(paddle.matmul(F.silu(gate) * up, self.words.weight, transpose_y=True)), keys, values

    def forward(self, ids, limit):
        batch = paddle.shape(ids)[0]
        scores, keys, values = self.step(ids, paddle.zeros([batch, 0, 1, 4]), paddle.zeros([batch, 0, 1, 4]))
        total, going = paddle.zeros([batch, 1]), paddle.full([batch, 1], True, "bool")
        while paddle.shape(ids)[1] < limit and paddle.any(going):
            best = paddle.where(going, scores.argmax(-1).unsqueeze(-1), paddle.zeros_like(ids[:, :1]))
            total = paddle.where(going, total + paddle.index_sample(scores, best), total)
            going, ids = paddle.logical_and(going, best != 0), paddle.concat([ids, best], 1)
            scores, keys, values = self.step(best, keys, values)
        return total, ids


@network(floats(-2, 6), only="legacy", gradients=False)
class BeamSearch(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.cell, self.head = nn.Embedding(9, 6), nn.GRUCell(6, 6), nn.Linear(6, 9)

    def forward(self, state):
        decoder = nn.BeamSearchDecoder(self.cell, 0, 1, 3, self.words, self.head)
        return nn.dynamic_decode(decoder, state, max_step_num=4)[0]


@network(floats(-2, -12, 8), given([12, 7], "int64", (-2,)))
class Speech(nn.Layer):
    def __init__(self):
        super().__init__()
        self.wide, self.deep = nn.Conv1D(8, 16, 1), nn.Conv1D(8, 8, 3, groups=8, padding=1, padding_mode="reflect")
        self.norm, self.up = nn.BatchNorm1D(8), nn.Conv1DTranspose(8, 2, 4, 2, 1)
        self.rnn, self.attention = nn.GRU(8, 4, direction="bidirect"), Attention()

    def forward(self, x, lengths):
        padding = paddle.arange(x.shape[1]).unsqueeze(0) >= lengths.unsqueeze(1)
        y = self.attention(self.rnn(x)[0], padding.astype("float32")[:, None, None] * -1e9).transpose([0, 2, 1])
        y = F.swish(self.norm(self.deep(F.glu(self.wide(y), 1))))
        return self.up(F.leaky_relu(paddle.masked_fill(y, padding.unsqueeze(1), 0.0), 0.1))
