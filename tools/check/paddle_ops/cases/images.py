"""Convolutions, pools, normalisations, resizing and detection."""

import itertools

import paddle
import paddle.nn.functional as F
from case import LEGACY, boxes, case, constant, floats, given, ints, multiclass_nms, raw
from paddle import _C_ops
from paddle.vision import ops

LAYOUTS = ("NCHW", "NHWC")


@case(floats(-2, 4, -9, 4), floats(6, 4, 3, 2), floats(4, 1, 3, 3), floats(6))
def convolutions(x, w, depthwise, bias):
    variants = [{}, {"stride": 2, "padding": [1, 2]}, {"padding": [1, 0, 2, 1], "dilation": 2}, {"padding": "VALID"}]
    variants += [{"padding": "SAME", "stride": 2}, {"padding": "SAME", "dilation": 2}]
    x_last = x.transpose([0, 2, 3, 1])
    return [
        [F.conv2d(x, w, bias, **variant) for variant in variants],
        [F.conv2d(x_last, w, bias, data_format="NHWC", **variant) for variant in variants[:3]],
        [
            F.conv2d(x, w[:, :2], groups=2),
            F.conv2d(x, depthwise, padding=1, groups=4),
            F.conv1d(x[..., 0], w[..., 0], stride=2),
        ],
        F.conv3d(x.unsqueeze(-1), w.unsqueeze(-1), stride=[2, 1, 1], padding=[1, 0, 1]),
        raw("depthwise_conv2d", {"Input": x, "Filter": depthwise}, "Output", groups=4)
        if LEGACY
        else _C_ops.depthwise_conv2d(x, depthwise, [1, 1], [0, 0], "EXPLICIT", 4, [1, 1], "NCHW"),
    ]


@case(floats(-2, 4, 5, 4), floats(4, 3, 3, 4), floats(4, 1, 3, 3))
def transposed_convolutions(x, w, depthwise):
    variants = [{}, {"stride": 2, "padding": [1, 2]}, {"padding": [1, 0, 2, 1], "dilation": 2}, {"groups": 2}]
    variants += [{"stride": 2, "output_padding": 1}, {"stride": 2, "output_size": [12, 10]}]
    variants += [{"padding": "SAME", "stride": 2}, {"padding": "SAME", "stride": 3}, {"padding": "VALID", "stride": 2}]
    return [
        [F.conv2d_transpose(x, w, **variant) for variant in variants],
        F.conv2d_transpose(x.transpose([0, 2, 3, 1]), w, stride=2, data_format="NHWC"),
        [F.conv2d_transpose(x, depthwise, stride=2, groups=4), F.conv1d_transpose(x[..., 0], w[..., 0], stride=2)],
        F.conv3d_transpose(x.unsqueeze(-1), w.unsqueeze(-1), stride=2, padding=[1, 0, 0]),
    ]


@case(floats(-2, 4, 6, 5), floats(6, 2, 3, 3), floats(-2, 36, 3, 3), floats(-2, 18, 3, 3, low=0))
def deformable(x, w, offset, mask):
    attrs = {"stride": 2, "padding": 1, "deformable_groups": 2, "groups": 2}
    return [ops.deform_conv2d(x, offset, w, **attrs), ops.deform_conv2d(x, offset, w, mask=mask, **attrs)]


@case(floats(2, 7, 10, 9))
def pools(x):
    windows = [(2, 2, 0), (3, 2, 1), ([3, 4], 1, [1, 0, 1, 2]), (3, 2, "SAME"), (4, 1, "SAME")]
    volume = x.unsqueeze(1)
    pooled, where = F.max_pool2d(x, 2, return_mask=True)
    patches = F.unfold(x, [2, 3], [2, 1], [1, 0, 1, 0], [1, 2])
    return [
        [F.max_pool2d(x, *w, ceil_mode=ceil) for w in windows for ceil in (False, True)],
        [F.avg_pool2d(x, *w, *flags) for w in windows for flags in itertools.product((False, True), repeat=2)],
        [f(x, 3, 2, 1, data_format="NHWC") for f in (F.max_pool2d, F.avg_pool2d)],
        [F.adaptive_avg_pool2d(x, size, layout) for size in (1, [5, 3], [4, None], 12) for layout in LAYOUTS],
        [
            F.adaptive_max_pool2d(x, [4, 3], return_mask=True),
            F.adaptive_max_pool2d(x, 1),
            F.adaptive_avg_pool1d(x[0], 4),
        ],
        [
            F.max_pool1d(x[0], 3, 2),
            F.max_pool3d(volume, 3, 2, 1),
            F.avg_pool3d(volume, 2),
            F.adaptive_avg_pool3d(volume, 3),
        ],
        [F.max_pool3d(volume, 2, return_mask=True), F.max_pool2d(x, 3, 2, 1, return_mask=True)],
        [
            F.max_unpool2d(pooled, where, 2, output_size=[10, 9]),
            patches,
            F.fold(patches, [10, 9], [2, 3], [2, 1], [1, 0], [1, 2]),
        ],
        raw("pool2d", {"X": x}, pooling_type="max", ksize=[1, 1], global_pooling=True)
        if LEGACY
        else F.lp_pool2d(x.abs(), 3, 2),
    ]


@case(floats(-3, 4, 5, 4), floats(4), floats(4), floats(4, low=0.5), floats(20))
def normalisations(x, a, b, variance, flat):
    return [
        [F.batch_norm(x, a, variance, b, a, epsilon=0.001, data_format=layout) for layout in LAYOUTS],
        [F.batch_norm(x[:, :, 0, 0], a, variance, b, a)],
        [F.layer_norm(x, 4, a, b), F.layer_norm(x, [5, 4], flat, flat, 0.001), F.layer_norm(x, [4, 5, 4])],
        [F.instance_norm(x, weight=a, bias=b), F.instance_norm(x), F.local_response_norm(x, 3)],
        [paddle.nn.GroupNorm(2, 4, data_format=layout)(x) for layout in LAYOUTS],
        [
            raw("lrn", {"X": x}, "Out MidOut", n=3, alpha=0.1, k=1.5)[0],
            [raw("affine_channel", {"X": x, "Scale": a, "Bias": b}, data_layout=layout) for layout in LAYOUTS],
            raw("group_norm", {"X": x, "Scale": a, "Bias": b}, "Y Mean Variance", groups=2)[0],
        ]
        if LEGACY
        else [
            [_C_ops.affine_channel(x, a, b, layout) for layout in LAYOUTS],
            F.batch_norm(x, a + 0, variance + 0, b, a, use_global_stats=False),
        ],
    ]


@case(floats(-2, 3, 7, 5), given([9, 4], "int32"))
def resizing(x, size):
    modes = [("nearest", False, 0), ("bicubic", False, 0), ("bicubic", True, 0)]
    modes += [("bilinear", False, 0), ("bilinear", False, 1), ("bilinear", True, 0)]
    targets = [{"size": [10, 3]}, {"scale_factor": 2}, {"scale_factor": [1.5, 0.7]}, {"size": size}]
    targets += [{"size": [size[0], 6]}, {"size": [2, 8]}, {"size": [4, 9], "data_format": "NHWC"}]
    return [
        [F.interpolate(x, mode=m, align_corners=c, align_mode=a, **target) for m, c, a in modes for target in targets],
        [F.interpolate(x, [1, 3], mode=m, align_corners=c, align_mode=a) for m, c, a in modes],
        F.interpolate(x[0], [8], mode="linear", data_format="NCW"),
        [F.interpolate(x.unsqueeze(1), [4, 9, 3], mode=m, data_format="NCDHW") for m in ("trilinear", "nearest")],
        F.interpolate(x, scale_factor=constant([2, 3], "float32"), mode="bilinear"),
    ]


@case(floats(-2, 3, 7, 5), only="legacy")
def legacy_resizing(x):
    return [
        [
            raw(
                f"{method}_interp{version}",
                {"X": x},
                interp_method=method,
                align_corners=corners,
                align_mode=0,
                **target,
            )
            for method in ("nearest", "bilinear", "bicubic")
            for version, target in (
                ("", {"scale": 1.5}),
                ("", {"out_h": 4, "out_w": 9}),
                ("_v2", {"scale": [1.5, 2.0]}),
            )
            for corners in (False, True)
        ],
        raw("linear_interp", {"X": x[0]}, interp_method="linear", out_w=8),
        raw("trilinear_interp", {"X": x.unsqueeze(1)}, interp_method="trilinear", out_d=2, out_h=4, out_w=8),
    ]


@case(floats(-4, 8, 6, 4), floats(-4, 3, 5, 2, low=-1.4, high=1.4), floats(-4, 2, 3))
def sampling(x, grid, theta):
    options = itertools.product(("bilinear", "nearest"), ("zeros", "border", "reflection"), (False, True))
    return [
        [F.grid_sample(x, grid, *option) for option in options],
        [F.affine_grid(theta, [4, 1, 3, 5], corners) for corners in (False, True)],
        [f(x, 2, layout) for f in (F.pixel_shuffle, F.pixel_unshuffle, F.channel_shuffle) for layout in LAYOUTS],
        [F.temporal_shift(x, 2, 0.3, data_format=layout) for layout in LAYOUTS],
        raw("shuffle_channel", {"X": x}, group=4) if LEGACY else _C_ops.shuffle_channel(x, 4),
    ]


@case(floats(-2, 16, 4, 4), given([[100, 140], [90, 64]], "int32"), floats(-2, 3, 32, 48), boxes(5), floats(5, 5, 4))
def box_decoding(x, sizes, image, priors, deltas):
    anchors, variance = [10, 13, 30, 16], [0.1, 0.1, 0.2, 0.2]
    return [
        ops.yolo_box(x, sizes, anchors, 3, 0.3, 16),
        ops.yolo_box(x, sizes, anchors, 2, 0.3, 8, False, scale_x_y=1.1, iou_aware=True, iou_aware_factor=0.4),
        ops.prior_box(x[:, :, :3], image, [4.0, 8.0], [9.0, 20.0], [2.0, 3.0], flip=True, clip=True),
        ops.prior_box(x, image, [4.0], [9.0], [2.0], steps=[7.0, 9.0], offset=0.2, min_max_aspect_ratios_order=True),
        [
            ops.box_coder(priors, v, priors[:3] * 0.9, box_normalized=n)
            for v in (variance, priors)
            for n in (True, False)
        ],
        [
            ops.box_coder(priors, v, deltas, "decode_center_size", n, axis)
            for v, n, axis in itertools.product((variance, priors), (True, False), (0, 1))
        ],
    ]


@case(floats(-2, 3, 10, 12), boxes(-7, extent=22), given([3, 4], "int32"))
def regions(x, rois, counts):
    return [
        [ops.roi_align(x, rois, counts, (2, 3), 0.5, ratio, aligned) for ratio in (-1, 2) for aligned in (False, True)],
        ops.roi_pool(x, rois, counts, (2, 3), 0.5),
        [ops.distribute_fpn_proposals(rois * 30, 2, 5, 4, 224, offset, counts) for offset in (False, True)],
    ]


@case(
    boxes(-2, 40),
    floats(-2, 4, 40, low=0, high=1),
    boxes(30, 3),
    floats(30, 3, low=0, high=1),
    given([12, 18], "int32"),
)
def suppression(shared, scores, own, own_scores, counts):
    return [
        multiclass_nms(shared, scores, None, 0.3, -1, -1, 0.3, True, 1.0, -1),
        multiclass_nms(shared * 30, scores, None, 0.1, 20, 25, 0.7, False, 0.9, 0),
        multiclass_nms(shared, scores, None, 2.0, 20, 25, 0.5, True, 1.0, 0),
        multiclass_nms(own, own_scores, counts, 0.2, -1, 12, 0.3, True, 1.0, 2),
        ops.matrix_nms(shared, scores, 0.2, 0.3, 20, 30, return_index=True),
        ops.matrix_nms(shared * 30, scores, 0.2, 0.1, -1, -1, True, 1.5, -1, False, return_index=True),
        ops.matrix_nms(shared, scores, 2.0, 0.3, 20, 30, return_index=True),
        [ops.nms(shared[0], 0.3), ops.nms(shared[0], 0.2, scores[0, 0])],
    ]


@case(floats(-2, 3, 4, 5), floats(-2, 12, 4, 5), given([[40, 50], [30, 45]], "float32"), boxes(4, 5, 3, extent=50))
def proposals(scores, deltas, sizes, anchors):
    variances = paddle.full_like(anchors, 0.3)
    variants = [(40, 10, 0.5, 0.1, 1.0, False), (100, 100, 0.7, 8.0, 0.9, True), (40, 10, 0.5, 500.0, 1.0, False)]
    return [ops.generate_proposals(scores, deltas, sizes, anchors, variances, *variant, True) for variant in variants]


@case(floats(-1, 2, 7, 6), floats(-1, 2, 4, 6, 4))
def more_pools(x, volume):
    pooled, where = F.max_pool3d(volume, 2, return_mask=True)
    line, places = F.max_pool1d(x[0], 2, return_mask=True)
    powers = [] if LEGACY else [1, 2, 3, 1.5, -1, -2, float("inf")]
    return [
        [F.max_unpool3d(pooled, where, 2, output_size=size) for size in ([4, 6, 4], [5, 7, 4])],
        F.max_unpool1d(line, places, 2, output_size=[2, 7, 1, 6] if LEGACY else [2, 7, 6]),
        [[F.lp_pool2d(x, p, 2), F.lp_pool2d(x, p, 3, 2, 1, True), F.lp_pool1d(x[0], p, 2)] for p in powers],
        [F.lp_pool2d(x, p, [2, 3], 2, "SAME", data_format="NHWC") for p in powers[:2]],
    ]


@case(ints(-1, 1, -9, -11, high=256, dtype="uint8"), given([13, 7], "int32"))
def integer_resizing(x, size):
    even = paddle.full([1, 1, 9, 11], 255, "uint8")
    places = [{"align_mode": 0}, {"align_mode": 1}, {"align_corners": True}]
    targets = [{"size": [20, 23]}, {"size": size}, {"scale_factor": 2}, {"scale_factor": [0.7, 2.3]}, {"size": [1, 11]}]
    return [
        [
            F.interpolate(y, mode="bilinear", **place, **target)
            for y in (x, even)
            for place in places
            for target in targets
        ],
        F.interpolate(x.reshape([1, 3, 11, 3]), [7, 15], mode="bilinear", data_format="NHWC"),
        [
            F.interpolate(x.reshape([1, 1, 3, 3, 11]), [4, 7, 15], mode="trilinear", data_format="NCDHW", **p)
            for p in places
        ],
        [
            F.interpolate(x, scale_factor=2.3),
            F.interpolate(x[0], [17], mode="linear", data_format="NCW") if LEGACY else [],
        ],
    ]


@case(floats(-1, 1, -10, -100))
def inexact_scales(x):
    """Paddle 2 multiplies sizes by them in float32, and Paddle 3 in float64."""
    modes = [("nearest", False, 0), ("bicubic", False, 0), ("bicubic", True, 0)]
    modes += [("bilinear", False, 0), ("bilinear", False, 1), ("bilinear", True, 0)]
    return [
        [F.interpolate(x, None, [0.7, 0.29], m, corners, align) for m, corners, align in modes],
        [F.interpolate(x, None, scales) for scales in ([0.3, 1.15], [1.2, 0.57], [1.01, 1.001])],
        F.interpolate(x[0], None, 0.57, "linear", data_format="NCW"),
    ]


@case(floats(-1, 2, -11, -14), given([4, 5], "int32"), only="pir")
def antialiasing(x, size):
    targets = [{"size": [3, 20]}, {"size": size}, {"scale_factor": [0.5, 0.3]}, {"size": [1, 14]}, {"size": [11, 14]}]
    targets += [{"size": [3, 2], "data_format": "NHWC"}]
    return [
        F.interpolate(x, mode=mode, align_corners=corners, antialias=True, **target)
        for mode in ("bilinear", "bicubic")
        for corners in (False, True)
        for target in targets
    ]
