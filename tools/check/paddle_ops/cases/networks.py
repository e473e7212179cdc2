"""Whole networks, with random weights."""

import functools

import paddle
from case import add, floats, given, ints, network
from paddle import nn
from paddle.vision import models

VISION = {
    "alexnet": 224,
    "densenet121": 64,
    "googlenet": 224,
    "inception_v3": 96,
    "mobilenet_v1": 64,
    "mobilenet_v2": 64,
    "mobilenet_v3_small": 64,
    "resnet18": 64,
    "resnext50_32x4d": 64,
    "shufflenet_v2_swish": 64,
    "squeezenet1_1": 64,
}
for name, size in VISION.items():
    add(name, functools.partial(getattr(models, name), num_classes=10), [floats(-1, 3, size, size)], is_network=True)
add("vgg11", lambda: models.vgg11(batch_norm=True, num_classes=0), [floats(-1, 3, 64, 64)], is_network=True)
add("lenet", models.LeNet, [floats(-2, 1, 28, 28)], is_network=True)


@network(ints(-2, -7, high=20), ints(-2, -5, high=20))
class Translator(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 16, padding_idx=0), nn.Embedding(10, 16)
        self.transformer = nn.Transformer(16, 4, 2, 2, 32, activation="gelu", normalize_before=True)
        self.register_buffer("offset", paddle.linspace(0, 1, 16))

    def embed(self, ids):
        return self.words(ids) + self.places(paddle.cumsum(paddle.ones_like(ids), 1) - 1) + self.offset

    def forward(self, source, target):
        padding = (source != 0).unsqueeze([1, 2])
        causal = self.transformer.generate_square_subsequent_mask(paddle.shape(target)[1])
        y = self.transformer(self.embed(source), self.embed(target), padding, causal, padding)
        return paddle.matmul(y, self.words.weight, transpose_y=True)


@network(floats(-3, -6, 4), given([6, 2, 4], "int32", (-3,)))
class Recurrent(nn.Layer):
    def __init__(self):
        super().__init__()
        self.layers = nn.LayerList(
            [
                nn.LSTM(4, 5, 2, "bidirect", dropout=0.2),
                nn.GRU(4, 5, 2, "bidirect"),
                nn.GRU(4, 5),
                nn.SimpleRNN(4, 5, 2, "bidirect"),
                nn.SimpleRNN(4, 5, activation="relu"),
            ]
        )

    def forward(self, x, lengths):
        return [[layer(x), layer(x, sequence_length=lengths)] for layer in self.layers]


@network(floats(-2, 16, 16, 3))
def channels_last():
    layout = {"data_format": "NHWC"}
    return nn.Sequential(
        *(nn.Conv2D(3, 8, 3, padding=1, **layout), nn.BatchNorm2D(8, **layout), nn.PReLU(8, **layout)),
        *(nn.MaxPool2D(2, **layout), nn.Conv2D(8, 8, 3, groups=8, **layout), nn.Upsample(scale_factor=2, **layout)),
        *(nn.Conv2DTranspose(8, 4, 2, 2, **layout), nn.AdaptiveAvgPool2D(2, **layout), nn.Flatten(), nn.Linear(16, 3)),
    )


@network(floats(-2, 4, 8, 8))
def older_layers():
    return nn.Sequential(nn.BatchNorm(4, act="relu"), nn.InstanceNorm2D(4), nn.Dropout2D(0.2))


@network(floats(4, 3, 2), gradients=False)
def spectral_norm():
    return nn.SpectralNorm([4, 3, 2], dim=1, power_iters=2)
