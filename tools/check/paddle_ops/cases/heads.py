"""Heads that state their number of classes in a reshape, which a resized head has to rewrite."""

import paddle
from case import floats, network
from paddle import nn


@network(floats(-2, 6, 6))
class ListedClasses(nn.Layer):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 6)

    def forward(self, x):
        return nn.functional.softmax(self.head(x).reshape([-1, 6]))


@network(floats(-2, 3, -4, -5))
class ComputedClasses(nn.Layer):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Conv2D(3, 6, 1), nn.BatchNorm2D(6))

    def forward(self, x):
        shape = paddle.shape(x)
        scores = self.head(x).transpose([0, 2, 3, 1])
        return nn.functional.sigmoid(scores.reshape([shape[0], shape[2] * shape[3], 6]))
