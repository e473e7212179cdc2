"""Tiny detectors with the layouts that exporters write, and pictures of shapes for them to find."""

import numpy as np
from PIL import Image

import graphrt

SIZE, WIDTH, BINS, STRIDES = 64, 16, 6, (8, 16)
ANCHORS = np.float32([[[12, 12], [20, 20]], [[24, 24], [36, 36]]])


class Net(graphrt.Builder):
    def __init__(self, batch):
        super().__init__()
        self.arrays, self.rng = {}, np.random.default_rng(0)
        x = self.op("relu", self.conv(self.input("image", [batch, 3, SIZE, SIZE], "float32"), 3, WIDTH, 4, 4))
        self.levels = []
        for _ in STRIDES:
            x = self.op("relu", self.conv(self.op("relu", self.conv(x, WIDTH, WIDTH, 2, 2)), WIDTH, WIDTH, 3))
            self.levels.append(x)

    def weight(self, array, name="w"):
        self.arrays[name := f"{name}{len(self.arrays)}"] = np.asarray(array, "float32")
        return self.param(name, np.shape(array), "float32")

    def random(self, *shape, inputs):
        return self.weight(self.rng.normal(0, (2 / inputs) ** 0.5, shape))

    def conv(self, x, inputs, outputs, size=1, stride=1):
        kernel, pad = self.random(outputs, inputs, size, size, inputs=inputs * size**2), size // 2 * (stride == 1)
        return self.op("conv", x, kernel, self.random(outputs, inputs=50), strides=[stride] * 2, pads=[pad] * 4)

    def linear(self, x, inputs, outputs):
        return self.op(
            "add", self.op("matmul", x, self.random(inputs, outputs, inputs=inputs)), self.random(outputs, inputs=50)
        )

    def rows(self, x, channels):
        return self.op("reshape", x, [0, channels, -1])

    def last(self, x):
        return self.op("transpose", x, perm=[0, 2, 1])

    def decoded(self, logits, strides=STRIDES):
        """[batch, 4 * BINS, cells] as the two corners of each box."""
        shares = self.op(
            "softmax", self.op("transpose", self.op("reshape", logits, [0, 4, BINS, -1]), perm=[0, 2, 1, 3]), axis=1
        )
        distances = self.rows(self.op("conv", shares, self.weight(np.arange(BINS).reshape(1, -1, 1, 1), "bins")), 4)
        before, after = self.ops("split", distances, axis=1, count=2, outputs=2)
        centres = self.weight(np.concatenate([cells(stride) + 0.5 for stride in strides]).T[None], "centres")
        scales = self.weight(np.concatenate([np.full((SIZE // n) ** 2, n) for n in strides])[None], "strides")
        return [
            self.op("mul", self.op(kind, centres, side), scales) for kind, side in (("sub", before), ("add", after))
        ]

    def model(self, **outputs):
        for name, value in outputs.items():
            self.output(name, value)
        return graphrt.Model(self.build(), self.arrays)


def cells(stride):
    return np.indices((SIZE // stride,) * 2).T.reshape(-1, 2)


def yolo8(classes, batch="n", extra=0):
    """Distributions and classes are joined, and split again. One table comes out."""
    b, width = Net(batch), 4 * BINS + classes
    levels = [b.op("concat", b.conv(x, WIDTH, 4 * BINS), b.conv(x, WIDTH, classes), axis=1) for x in b.levels]
    joined = b.op("concat", *(b.rows(level, width) for level in levels), axis=2)
    sides, logits = b.ops("split", joined, [4 * BINS, classes], axis=1, outputs=2)
    low, high = b.decoded(sides)
    parts = b.op("affine", b.op("add", low, high), scale=0.5), b.op("sub", high, low), b.op("sigmoid", logits)
    more = [b.op("concat", *(b.rows(b.conv(x, WIDTH, extra), extra) for x in b.levels), axis=2)] if extra else []
    return b.model(output0=b.op("concat", *parts, *more, axis=1))


def yolo5(classes, batch="n", decodes=True):
    """One layer gives a box, an objectness and the classes for each of two anchors."""
    b, width, levels = Net(batch), 5 + classes, []
    for x, stride, anchors in zip(b.levels, STRIDES, ANCHORS, strict=True):
        side = SIZE // stride
        y = b.op("reshape", b.conv(x, WIDTH, 2 * width), [0, 2, width, side, side])
        y = b.op("sigmoid", b.op("transpose", y, perm=[0, 1, 3, 4, 2]))
        xy, wh, scores = (b.op("slice", y, [start], [end], [4]) for start, end in ((0, 2), (2, 4), (4, width)))
        xy, wh = b.op("affine", xy, scale=2), b.op("mul", wh, wh)
        if decodes:
            xy = b.op(
                "affine", b.op("add", xy, b.weight(cells(stride).reshape(side, side, 2) - 0.5, "grid")), scale=stride
            )
            wh = b.op("mul", wh, b.weight(4 * anchors.reshape(2, 1, 1, 2), "anchors"))
        levels.append(b.op("reshape", b.op("concat", xy, wh, scores, axis=4), [0, -1, width]))
    return b.model(output0=b.op("concat", *levels, axis=1))


def picodet(classes, batch="n"):
    """One layer gives classes and distributions. Each level has two outputs, and the caller decodes them."""
    b = Net(batch)
    parts = [
        b.ops("split", b.conv(x, WIDTH, classes + 4 * BINS), [classes, 4 * BINS], axis=1, outputs=2) for x in b.levels
    ]
    scores = {f"scores{n}": b.last(b.rows(b.op("sigmoid", part[0]), classes)) for n, part in enumerate(parts)}
    return b.model(**scores, **{f"sides{n}": b.last(b.rows(part[1], 4 * BINS)) for n, part in enumerate(parts)})


def with_nms(classes, batch="n"):
    """As PaddleDetection's: the coarsest level first, the root of two scores, a scale factor, and suppression."""
    b = Net(batch)

    def score(x):
        both = b.op("mul", *(b.op("sigmoid", b.conv(x, WIDTH, count)) for count in (classes, 1)))
        return b.rows(b.op("sqrt", b.op("affine", both, shift=1e-9)), classes)

    scores = b.op("concat", *map(score, b.levels[::-1]), axis=2)
    sides = b.op("concat", *(b.rows(b.conv(x, WIDTH, 4 * BINS), 4 * BINS) for x in b.levels[::-1]), axis=2)
    factors = b.op("gather", b.input("scale_factor", [batch, 2], "float32"), [[1, 0, 1, 0]], axis=1)
    boxes = b.op("div", b.last(b.op("concat", *b.decoded(sides, STRIDES[::-1]), axis=1)), factors)
    rule = {"score_threshold": 0.025, "iou_threshold": 0.6, "per_class": 1000, "per_image": 100}
    labels, kept, places, counts = b.ops("multiclass_nms", boxes, scores, **rule, outputs=4)
    columns = b.op("cast", labels, dtype="float32"), b.op("gather", b.op("reshape", scores, [-1]), places)
    rows = b.op("stack", *columns, axis=1), b.op("gather", b.op("reshape", boxes, [-1, 4]), kept)
    return b.model(rows=b.op("concat", *rows, axis=1), counts=counts)


def detr(classes, batch="n"):
    """Each cell of the coarse level stands for a query."""
    b = Net(batch)
    states = b.op("add", b.last(b.rows(b.levels[-1], WIDTH)), b.weight(np.eye(WIDTH) * 3))
    states = b.op("relu", b.linear(states, WIDTH, 64))
    return b.model(logits=b.linear(states, 64, classes + 1), pred_boxes=b.op("sigmoid", b.linear(states, 64, 4)))


DETECTORS = [yolo8, yolo5, picodet, with_nms, detr]

COLOURS = {"red": (230, 40, 40), "green": (40, 230, 40)}


def drawn(folder, count, seed=0):
    """Pictures of several sizes with up to two coloured boxes: (path, (width, height), [(label, box)])."""
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        width, height = (int(side) for side in rng.integers(80, 120, 2))
        pixels, objects = rng.integers(0, 60, (height, width, 3), "uint8"), []
        for half in range(2) if number % 8 else ():
            (across, down), label = rng.integers(24, 38, 2), list(COLOURS)[rng.integers(2)]
            left, top = half * (width // 2) + rng.integers(width // 2 - across), rng.integers(height - down)
            pixels[top : top + down, left : left + across] = COLOURS[label]
            objects.append((label, [int(n) for n in (left, top, left + across, top + down)]))
        Image.fromarray(pixels).save(path := folder / f"{number}.png")
        yield path, (width, height), objects


def as_yolo(root, pictures):
    for path, size, objects in pictures:
        file = root / "labels" / path.relative_to(root / "images").with_suffix(".txt")
        file.parent.mkdir(parents=True, exist_ok=True)
        boxes = [(list(COLOURS).index(label), np.reshape(box, (2, 2)) / size) for label, box in objects]
        file.write_text("".join(f"{n} {' '.join(map(str, [*box.mean(0), *box[1] - box[0]]))}\n" for n, box in boxes))
    (root / "data.yaml").write_text("train: images\nnames: [red, green]\n")
    return root / "data.yaml"


def as_coco(pictures):
    """The ids of the categories have a gap, as COCO's own have."""
    ids, images, annotations = {name: 3 * number + 1 for number, name in enumerate(COLOURS)}, [], []
    for number, (path, (width, height), objects) in enumerate(pictures):
        images.append({"id": number, "file_name": path.name, "width": width, "height": height})
        for label, (left, top, right, bottom) in objects:
            box = {"bbox": [left, top, right - left, bottom - top], "area": 1, "iscrowd": 0}
            annotations.append({"id": len(annotations) + 1, "image_id": number, "category_id": ids[label], **box})
    return {"images": images, "annotations": annotations, "categories": [{"id": n, "name": k} for k, n in ids.items()]}
