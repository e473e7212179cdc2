"""Export a detector with the shape of PicoDet-S, and seeded random weights. This runs under Paddle 2's Python.

usage: PADDLE_PYTHON tools/bench/picodet.py PREFIX

An LCNet backbone, a CSP-PAN neck and a GFL head. The one result has a row for each cell of the four levels: the score
of each class, then the box. Suppression is left out, since its cost depends on trained weights.
"""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

SIZE, CLASSES, BINS, WIDTH = 320, 80, 8, 96
STRIDES = (8, 16, 32, 64)
# The backbone's blocks, as (kernel, channels, stride, squeeze and excite). The last three stages feed the neck.
STAGES = (
    [(3, 24, 1, False), (3, 48, 2, False), (3, 48, 1, False)],
    [(3, 96, 2, False), (3, 96, 1, False)],
    [(3, 192, 2, False), *[(5, 192, 1, False)] * 5],
    [(5, 384, 2, True), (5, 384, 1, True)],
)


def conv(inputs, outputs, kernel=1, stride=1, groups=1):
    layer = nn.Conv2D(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias_attr=False)
    return nn.Sequential(layer, nn.BatchNorm2D(outputs, momentum=0.0), nn.Hardswish())


def separable(inputs, outputs, kernel=5, stride=1, excite=False):
    gate = [SqueezeExcite(inputs)] if excite else []
    return nn.Sequential(conv(inputs, inputs, kernel, stride, inputs), *gate, conv(inputs, outputs))


class SqueezeExcite(nn.Layer):
    def __init__(self, channels):
        super().__init__()
        self.down, self.up = nn.Conv2D(channels, channels // 4, 1), nn.Conv2D(channels // 4, channels, 1)

    def forward(self, x):
        return x * F.hardsigmoid(self.up(F.relu(self.down(F.adaptive_avg_pool2d(x, 1)))))


class CrossStage(nn.Layer):
    """Merges two maps. Half of the channels pass through a bottleneck, and half around it."""

    def __init__(self):
        super().__init__()
        half = WIDTH // 2
        self.through = nn.Sequential(conv(2 * WIDTH, half), conv(half, half), separable(half, half))
        self.around, self.merge = conv(2 * WIDTH, half), conv(WIDTH, WIDTH)

    def forward(self, first, second):
        x = paddle.concat([first, second], 1)
        return self.merge(paddle.concat([self.through(x), self.around(x)], 1))


class Neck(nn.Layer):
    def __init__(self, channels):
        super().__init__()
        self.narrow = nn.LayerList(conv(count, WIDTH) for count in channels)
        self.top_down, self.bottom_up = (nn.LayerList(CrossStage() for _ in range(2)) for _ in range(2))
        self.shrink = nn.LayerList(separable(WIDTH, WIDTH, stride=2) for _ in range(4))

    def forward(self, features):
        fine, middle, coarse = (self.narrow[i](features[i]) for i in range(3))
        middle = self.top_down[0](F.interpolate(coarse, scale_factor=2.0), middle)
        first = self.top_down[1](F.interpolate(middle, scale_factor=2.0), fine)
        second = self.bottom_up[0](self.shrink[0](first), middle)
        third = self.bottom_up[1](self.shrink[1](second), coarse)
        return [first, second, third, self.shrink[2](coarse) + self.shrink[3](third)]


class Head(nn.Layer):
    """The distance to each side of a cell's box is the mean of a distribution over `BINS` values."""

    def __init__(self, stride):
        super().__init__()
        self.stride, cells = stride, SIZE // stride
        self.tower = nn.Sequential(separable(WIDTH, WIDTH), separable(WIDTH, WIDTH))
        self.predict = nn.Conv2D(WIDTH, CLASSES + 4 * BINS, 1)
        centres = np.indices((cells, cells), "float32").T.reshape(-1, 2) + 0.5
        self.register_buffer("centres", paddle.to_tensor(centres))
        self.register_buffer("bins", paddle.arange(BINS, dtype="float32").reshape([BINS, 1]))

    def forward(self, x):
        cells = self.predict(self.tower(x)).flatten(2).transpose([0, 2, 1])
        logits, sides = paddle.split(cells, [CLASSES, 4 * BINS], 2)
        distances = paddle.matmul(F.softmax(sides.reshape([0, 0, 4, BINS])), self.bins).reshape([0, 0, 4])
        before, after = paddle.split(distances, 2, 2)
        boxes = paddle.concat([self.centres - before, self.centres + after], 2) * (self.stride / SIZE)
        return paddle.concat([F.sigmoid(logits), boxes], 2)


class Detector(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stem, self.stages, inputs = conv(3, 16, 3, 2), nn.LayerList(), 16
        for stage in STAGES:
            blocks = []
            for kernel, outputs, stride, excite in stage:
                blocks.append(separable(inputs, outputs, kernel, stride, excite))
                inputs = outputs
            self.stages.append(nn.Sequential(*blocks))
        self.neck, self.heads = Neck([stage[-1][1] for stage in STAGES[1:]]), nn.LayerList(map(Head, STRIDES))

    def forward(self, image):
        features = [self.stem(image)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        levels = self.neck(features[-3:])
        return paddle.concat([self.heads[i](levels[i]) for i in range(len(STRIDES))], 1)


def main(prefix):
    paddle.seed(0)
    detector = Detector()
    for layer in detector.sublayers():
        if isinstance(layer, nn.BatchNorm2D):
            layer.weight.set_value(paddle.uniform(layer.weight.shape, min=0.5, max=1.0))
            layer.bias.set_value(paddle.normal(0.5, 0.2, layer.bias.shape))
    with paddle.no_grad():  # With a momentum of 0, the running statistics become those of this batch.
        detector(paddle.uniform([4, 3, SIZE, SIZE], min=-1.0, max=1.0))
    detector.eval()
    paddle.jit.save(detector, prefix, [paddle.static.InputSpec([1, 3, SIZE, SIZE], "float32", "image")])


if __name__ == "__main__":
    main(*sys.argv[1:])
