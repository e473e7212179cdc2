"""Small detectors and segmenters, built the way PaddleDetection and PaddleSeg build theirs."""

import paddle
import paddle.nn.functional as F
from case import floats, given, multiclass_nms, network
from paddle import nn
from paddle.vision import ops

IMAGES = floats(-2, 3, -32, -48)


def block(inputs, outputs, size=3, stride=1, act=nn.Swish, **options):
    conv = nn.Conv2D(inputs, outputs, size, stride, size // 2 * options.get("dilation", 1), bias_attr=False, **options)
    return nn.Sequential(conv, nn.BatchNorm2D(outputs), act())


class Pyramid(nn.Layer):
    """Features at strides 4 and 8."""

    def __init__(self, act=nn.Swish):
        super().__init__()
        self.stem, self.down = block(12, 8, stride=2, act=act), block(8, 8, stride=2, act=act, groups=8)
        self.pooled, self.merge = block(24, 8, 1, act=act), block(16, 8, 1, act=act)

    def forward(self, x):
        fine = self.stem(paddle.concat([x[:, :, i::2, j::2] for i in (0, 1) for j in (0, 1)], 1))
        coarse = self.down(fine)
        coarse = self.pooled(paddle.concat([coarse, F.max_pool2d(coarse, 5, 1, 2), F.max_pool2d(coarse, 9, 1, 4)], 1))
        return [self.merge(paddle.concat([F.interpolate(coarse, scale_factor=2.0), fine], 1)), coarse]


@network(IMAGES, given([[32, 48], [30, 40]], "float32", (-2, 2)), given([[0.5, 0.5], [1, 2]], "float32", (-2, 2)))
class Yolo(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body, self.heads = Pyramid(nn.Mish), nn.LayerList([nn.Conv2D(8, 16, 1) for _ in range(2)])

    def forward(self, x, shapes, scales):
        sizes = paddle.cast(shapes / scales, "int32")
        maps = [self.heads[i](features) for i, features in enumerate(self.body(x))]
        found = [ops.yolo_box(y, sizes, [4, 6, 9, 7], 3, 0.005, 4 << i, scale_x_y=1.05) for i, y in enumerate(maps)]
        boxes = paddle.concat([pair[0] for pair in found], 1)
        scores = paddle.concat([pair[1].transpose([0, 2, 1]) for pair in found], 2)
        return maps[0], ops.matrix_nms(boxes, scores, 0.01, 0.01, -1, 20, background_label=-1, normalized=False)[:2]


@network(IMAGES, given([[0.5, 0.5], [1, 2]], "float32", (-2, 2)))
class AnchorFree(nn.Layer):
    """As PP-YOLOE and PicoDet: each side's distance is the mean of a distribution."""

    def __init__(self):
        super().__init__()
        self.body, self.gate = Pyramid(nn.Hardswish), nn.Conv2D(8, 8, 1)
        self.classes, self.sides = nn.Conv2D(8, 3, 3, padding=1), nn.Conv2D(8, 20, 3, padding=1)
        self.mean = nn.Conv2D(5, 1, 1, bias_attr=False)
        self.mean.weight.set_value(paddle.linspace(0, 4, 5).reshape([1, 5, 1, 1]))

    def forward(self, x, scales):
        points, strides, scores, distances = [], [], [], []
        for i, features in enumerate(self.body(x)):
            _, _, h, w = features.shape
            rows, columns = paddle.meshgrid(paddle.arange(end=h) + 0.5, paddle.arange(end=w) + 0.5)
            points.append(paddle.cast(paddle.stack([columns, rows], -1), "float32").reshape([-1, 2]))
            strides.append(paddle.full([h * w, 1], 4 << i, "float32"))
            gated = features * F.hardsigmoid(self.gate(F.adaptive_avg_pool2d(features, (1, 1))))
            scores.append(F.sigmoid(self.classes(gated + features)).reshape([-1, 3, h * w]))
            bins = self.sides(gated).reshape([-1, 4, 5, h * w]).transpose([0, 2, 3, 1])
            distances.append(self.mean(F.softmax(bins, 1)).squeeze(1))
        before, after = paddle.split(paddle.concat(distances, 1), 2, -1)
        centres, scores = paddle.concat(points), paddle.concat(scores, -1)
        boxes = paddle.concat([-before + centres, after + centres], -1) * paddle.concat(strides)
        scale_y, scale_x = paddle.split(scales, 2, -1)
        boxes /= paddle.concat([scale_x, scale_y, scale_x, scale_y], -1).reshape([-1, 1, 4])
        return boxes, scores, multiclass_nms(boxes, scores, None, 0.3, 50, 10, 0.6, True, 1.0, -1)[-1]


@network(floats(-2, 3, 32, 48))
class Detr(nn.Layer):
    """As RT-DETR: the best cells become queries, which sample the features around them."""

    def __init__(self):
        super().__init__()
        self.body, self.norm = Pyramid(), nn.LayerNorm(8)
        self.score, self.box, self.offsets, self.shares = (nn.Linear(8, n) for n in (3, 4, 16, 8))

    def forward(self, x):
        levels = self.body(x)
        memory = self.norm(paddle.concat([level.flatten(2).transpose([0, 2, 1]) for level in levels], 1))
        batch = paddle.shape(memory)[0]
        _, best = paddle.topk(self.score(memory).max(-1), 6, axis=1)
        images = paddle.arange(end=batch, dtype=best.dtype).unsqueeze(-1).tile([1, 6])
        queries = paddle.gather_nd(memory, paddle.stack([images, best], -1))
        anchors = F.sigmoid(self.box(queries)).detach()
        places = anchors[:, :, None, None, None, :2] + self.offsets(queries).reshape([0, 0, 2, 2, 2, 2]) / 8
        samples = []
        for i, level in enumerate(levels):
            grid = (2 * places - 1)[:, :, :, i].transpose([0, 2, 1, 3, 4]).flatten(0, 1)
            samples.append(F.grid_sample(level.reshape([batch * 2, 4, *level.shape[2:]]), grid, align_corners=False))
        shares = F.softmax(self.shares(queries).reshape([0, 0, 2, 4])).transpose([0, 2, 1, 3]).reshape([-1, 1, 6, 4])
        mixed = (paddle.stack(samples, -2).flatten(-2) * shares).sum(-1).reshape([batch, 8, 6]).transpose([0, 2, 1])
        boxes = F.sigmoid(self.box(mixed) + paddle.log(anchors.clip(1e-5) / (1 - anchors).clip(1e-5)))
        scores, index = paddle.topk(F.sigmoid(self.score(mixed)).flatten(1), 6, axis=-1)
        boxes = paddle.gather_nd(boxes, paddle.stack([images, index // 3], -1))
        return paddle.concat([(index % 3).unsqueeze(-1).astype("float32"), scores.unsqueeze(-1), boxes], -1)


@network(IMAGES, given([[32, 48], [30, 40]], "float32", (-2, 2)), gradients=False)
class TwoStage(nn.Layer):
    """As Mask R-CNN: proposals are made image by image, and their number depends on the data."""

    def __init__(self):
        super().__init__()
        self.body, self.scores, self.deltas = Pyramid(nn.ReLU), nn.Conv2D(8, 2, 1), nn.Conv2D(8, 8, 1)
        self.head, self.masks = nn.Linear(32, 3), nn.Conv2DTranspose(8, 3, 2, 2)
        self.register_buffer("cells", paddle.to_tensor([[-4.0, -4, 4, 4], [-12, -8, 12, 8]]))

    def forward(self, x, shapes):
        levels = self.body(x)
        size = paddle.shape(levels[0])
        rows, columns = paddle.meshgrid(*(paddle.arange(0, size[i] * 4, 4, "float32") for i in (2, 3)))
        anchors = (paddle.stack([columns, rows, columns, rows], -1).reshape([-1, 1, 4]) + self.cells).reshape([-1, 4])
        scores, deltas, found, counts = self.scores(levels[0]), self.deltas(levels[0]) * 0.1, [], []
        for n in range(paddle.slice(paddle.shape(shapes), [0], [0], [1])):
            inputs = scores[n : n + 1], deltas[n : n + 1], shapes[n : n + 1], anchors, paddle.ones_like(anchors)
            boxes, chances, _ = ops.generate_proposals(*inputs, 40, 20, 0.5, 0.0, return_rois_num=True)
            if paddle.shape(chances)[0] > 8:
                boxes = paddle.gather(boxes, paddle.topk(chances.flatten(), 8)[1])
            found.append(boxes)
            counts.append(paddle.shape(boxes)[0:1].astype("int32"))
        boxes, counts = paddle.concat(found), paddle.concat(counts)
        groups, order, sizes = ops.distribute_fpn_proposals(boxes, 2, 3, 3, 12, rois_num=counts)
        crops = [ops.roi_align(levels[i], groups[i], sizes[i], 2, 0.25 / (i + 1), 0) for i in range(2)]
        crops = paddle.gather(paddle.concat(crops), order)
        labels = self.head(crops.flatten(1)).argmax(-1)
        chosen = paddle.nonzero(F.one_hot(labels, 3).flatten())
        return boxes, counts, F.sigmoid(paddle.gather(self.masks(crops).flatten(0, 1), chosen))


@network(floats(1, 3, -32, -48))
class DynamicKernels(nn.Layer):
    """As SOLOv2: each confident cell gives the weights of a convolution."""

    def __init__(self):
        super().__init__()
        self.body, self.norm, self.head = Pyramid(), nn.GroupNorm(2, 10), nn.Conv2D(10, 9, 3, padding=1)

    def forward(self, x):
        fine, coarse = self.body(x)
        size = paddle.shape(coarse)
        lines = paddle.meshgrid(paddle.linspace(-1, 1, size[2]), paddle.linspace(-1, 1, size[3]))
        located = paddle.concat([coarse, *(line.unsqueeze([0, 1]).expand([size[0], 1, -1, -1]) for line in lines)], 1)
        cells = self.head(self.norm(F.interpolate(located, [4, 4], mode="bilinear")))[0].flatten(1).t()
        kept = paddle.nonzero(cells[:, 0] > cells[:, 0].mean())[:, 0]
        kept = paddle.gather(kept, paddle.argsort(paddle.gather(cells[:, 0], kept), descending=True))
        masks = F.sigmoid(F.conv2d(fine, paddle.gather(cells[:, 1:], kept).unsqueeze([2, 3])))[0].flatten(1)
        areas = masks.sum(1).expand([paddle.shape(kept)[0], paddle.shape(kept)[0]])
        shared = paddle.mm(masks, masks.t())
        return paddle.exp(-2 * paddle.triu(shared / (areas + areas.t() - shared), 1) ** 2).min(0), kept


@network(floats(-2, 3, -40, -56))
class Segmenter(nn.Layer):
    """Pyramid pooling, dilated convolutions, spatial attention and object context, as in PaddleSeg."""

    def __init__(self):
        super().__init__()
        self.body, self.wide, self.mix = Pyramid(nn.PReLU), block(8, 8, dilation=3), block(4, 1, act=nn.Sigmoid)
        self.drop, self.classes = nn.Dropout2D(0.1), nn.Conv2D(8, 4, 1)

    def forward(self, x):
        fine, coarse = self.body(x)
        size = paddle.shape(coarse)[2:]
        pools = [F.interpolate(F.adaptive_avg_pool2d(coarse, n), size, mode="bilinear") for n in (1, 2, 3)]
        up = F.interpolate(paddle.add_n(pools) + self.wide(coarse), fine.shape[2:], mode="bilinear", align_corners=True)
        share = self.mix(
            paddle.concat([f(y, 1, keepdim=True) for y in (fine, up) for f in (paddle.mean, paddle.max)], 1)
        )
        y = up * share + fine * (1 - share)
        regions = paddle.bmm(F.softmax(self.classes(y).flatten(2), 2), y.flatten(2).transpose([0, 2, 1]))
        context = paddle.einsum("bkc,bkhw->bchw", regions, F.softmax(paddle.einsum("bchw,bkc->bkhw", y, regions), 1))
        logits = F.interpolate(self.classes(self.drop(y + context)), paddle.shape(x)[2:], mode="bilinear")
        return logits, paddle.argmax(logits, 1, dtype="int32")
