"""Branches, loops and tensor arrays, written in Python and converted by Paddle."""

import paddle
from case import LEGACY, case, floats, given, ints, network
from paddle import nn


@network(floats(-3, 4), ints(high=5, low=2))
class NestedControl(nn.Layer):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, n):
        total = paddle.zeros([])
        for i in range(n):
            if i % 2 == 0:
                x = self.a(x)
                while x.abs().max() > 0.5:
                    x = x * 0.7
                    total += 1
            elif x.sum() > 0:
                x = self.b(x)
            else:
                total = total - x.mean()
        return x, total


@network(floats(-3, 4))
class UnequalBranches(nn.Layer):
    def forward(self, x):
        flag = 1
        assert x.abs().max() < 100
        if x[0, 0] > 0:
            y, flag = x[:1], 2
        else:
            y = paddle.concat([x, x])
        if paddle.shape(x)[0] > 5:
            y = y + 1
        if x[0, 1] > 0:
            return y * flag
        return -y


@network(floats(-3, 4), ints(high=9, low=5))
class EarlyExit(nn.Layer):
    def forward(self, x, n):
        for i in range(n):
            if i == 1:
                continue
            x = x * 1.5
            if x.max() > 8:
                break
        return x


@network(floats(-3, 4), ints(high=9, low=5))
class Ranges(nn.Layer):
    def forward(self, x, n):
        for i in range(n, -2, -3):
            x = x * 0.5 + i
        for j in range(n, 9 if LEGACY else 3):  # Paddle 2 refuses an empty range.
            x = x + j
        odd = paddle.arange(1, n, 2)
        return x, odd[n % 2 - 2], paddle.shape(odd)


@network(floats(-2, -6, 4))
class Appending(nn.Layer):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(4, 5)

    def forward(self, x):
        state, rows = paddle.zeros([paddle.shape(x)[0], 5]), []
        for i in range(paddle.shape(x)[1]):
            y, state = self.cell(x[:, i], state)
            rows.append(y)
        return paddle.stack(rows, 1), paddle.concat(rows, 1), rows[0], rows[-1], len(rows)


@network(floats(-2, 4), given(12, "int64"))
class Decoding(nn.Layer):
    """As PaddleOCR's table and attention heads: a buffer is written at the counter."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)

    def forward(self, x, limit):
        batch = paddle.shape(x)[0]
        scores, ids = paddle.zeros([batch, 13, 7]), paddle.zeros([batch, 13], "int64")
        for i in range(limit):
            x = paddle.tanh(x + self.embedding(ids[:, i]))
            scores[:, i, :] = self.head(x)
            ids[:, i + 1] = scores[:, i].argmax(-1)
            if (ids == 6).any(-1).all():
                break
        return scores, ids


@network(floats(-2, 4), given(4, "int64"))
class Growing(nn.Layer):
    def forward(self, x, n):
        y = paddle.reshape(x, [paddle.shape(x)[0], paddle.shape(x)[1] + n - n])
        for _ in range(n):
            y = paddle.concat([y, y[:, -2:].sum(1, keepdim=True)], 1)
        return y


@network(floats(-2, -5, 4), given([5, 3], "int64"))
class CellLoop(nn.Layer):
    def __init__(self):
        super().__init__()
        self.rnn = nn.BiRNN(nn.LSTMCell(4, 3), nn.LSTMCell(4, 3))

    def forward(self, x, lengths):
        return self.rnn(x, sequence_length=lengths)


@network(floats(-3, 4))
class ListEditing(nn.Layer):
    def forward(self, x):
        rows = []
        for i in range(paddle.shape(x)[0]):
            rows.append(x[i] + 1)
        rows[1] = x[0] * 2
        last = rows.pop()
        return paddle.concat(rows), paddle.concat(rows[1:2]), last


@case(floats(-3, 4), ints(1, high=3, dtype="int32"))
def switching(x, index):
    branches = {0: lambda: x + 1, 1: lambda: x * 2}
    array = paddle.tensor.array_write(x, paddle.zeros([1], "int64"))
    paddle.tensor.array_write(x * 3, paddle.tensor.array_length(array), array)
    return [
        paddle.static.nn.switch_case(index, branches, lambda: -x),
        paddle.tensor.array_read(array, (index % 2).astype("int64")),
    ]


@network(floats(-3, 4), ints(high=5, low=2))
class Detached(nn.Layer):
    """Inside a loop, Paddle keeps ops that nothing reads, such as those for einsum's backward pass."""

    def forward(self, x, n):
        for _ in range(n):
            x = paddle.tanh(paddle.einsum("bi,bj->bi", x, x.detach()) + x)
        return x


@network(floats(-3, 4), ints(high=5, low=2))
class DetachedInBranches(nn.Layer):
    def forward(self, x, n):
        for i in range(n):
            x = paddle.sin(x + 1)
            if i > 0:
                x = x * x.detach().detach()
            x = x + paddle.cos(x).detach()
        return x


@case(floats(-3, 4), only="pir")
def asserting(x):
    """An assertion is exported only from within a branch."""

    def checked():
        paddle.static.nn.control_flow.Assert(x.max() < 100, [x])
        return x * 2

    return paddle.static.nn.cond(x.max() > 0, checked, lambda: -x)
