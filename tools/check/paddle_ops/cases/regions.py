"""The detectors of Paddle 1.x, whose boxes carry their image in a LoD, and the ops that go with them."""

import paddle
import paddle.nn.functional as F
from case import boxes, case, either, floats, given, raw
from paddle.vision import ops

VARIANCES = [0.1, 0.1, 0.2, 0.2]
INFO = given([[40, 50, 1.5], [30, 45, 0.8]], "float32", (-2, 3))


def anchors_of(features, sizes, ratios, stride, offset=0.5):
    attrs = {"anchor_sizes": sizes, "aspect_ratios": ratios, "variances": VARIANCES, "stride": stride, "offset": offset}
    return either("anchor_generator", {"Input": features}, "Anchors Variances", **attrs)


def propose(scores, deltas, info, stride, min_size=4.0, keep=9):
    anchors, variances = anchors_of(scores, [stride * 1.5], [0.5, 1.0, 2.0], [stride, stride])
    inputs = {"Scores": scores, "BboxDeltas": deltas, "ImInfo": info, "Anchors": anchors, "Variances": variances}
    attrs = {"pre_nms_topN": 30, "post_nms_topN": keep, "nms_thresh": 0.6, "min_size": min_size, "eta": 1.0}
    return raw("generate_proposals", inputs, "RpnRois RpnRoiProbs RpnRoisNum:int32", **attrs)


@case(floats(-1, 2, -3, -4))
def anchors(x):
    return [anchors_of(x, [32.0, 64.0], [0.5, 1.0, 2.0], [16.0, 16.0]), anchors_of(x, [7.0], [0.3], [5.0, 9.0], 0.2)]


@case(floats(-1, 4, -3, -4), floats(-1, 1, -37, -54), boxes(5, extent=9), boxes(4, extent=9), only="legacy")
def older_boxes(x, image, first, second):
    attrs = {"variances": VARIANCES, "fixed_sizes": [8.0, 30.0], "fixed_ratios": [1.0, 2.0], "densities": [3, 1]}
    variants = [{"clip": False}, {"clip": True, "flatten_to_2d": True, "step_w": 21.0, "step_h": 16.0, "offset": 0.3}]
    scores, deltas = paddle.abs(first[:, :3]), paddle.tile(first - 4, [1, 3]) * paddle.arange(12, dtype="float32") / 4
    decoding = {"PriorBox": first, "PriorBoxVar": second[0] / 20, "TargetBox": deltas, "BoxScore": scores}
    return [
        [raw("density_prior_box", {"Input": x, "Image": image}, "Boxes Variances", **attrs, **v) for v in variants],
        [raw("iou_similarity", {"X": first, "Y": second}, box_normalized=flag) for flag in (False, True)],
        raw("polygon_box_transform", {"Input": x}, "Output"),
        raw("box_decoder_and_assign", decoding, "DecodeBox OutputAssignBox", box_clip=0.5),
    ]


@case(floats(-2, 3, 4, 5, low=0, high=1), floats(-2, 12, 4, 5), INFO, only="legacy")
def older_proposals(scores, deltas, info):
    return [propose(scores, deltas, info, 10.0, min_size, 30) for min_size in (0.0, 11.0, 500.0)]


@case(floats(-2, 15, 8, 10), floats(-2, 15, 4, 5), INFO, floats(60, 15), only="legacy")
def faster_rcnn(fine, coarse, info, head):
    """With a feature pyramid, and two images that keep different numbers of boxes."""
    levels = [(fine, 5.0), (coarse, 10.0)]
    found = [propose(F.sigmoid(x[:, :3]), x[:, 3:], info, stride) for x, stride in levels]
    inputs = {"MultiLevelRois": [level[0] for level in found], "MultiLevelScores": [level[1] for level in found]}
    (rois,) = raw("collect_fpn_proposals", inputs, "FpnRois", post_nms_topN=15)
    attrs = {"min_level": 2, "max_level": 3, "refer_level": 3, "refer_scale": 11}
    slots = "MultiFpnRois MultiFpnRois RestoreIndex:int32"
    *groups, order = raw("distribute_fpn_proposals", {"FpnRois": rois}, slots, **attrs)
    size = {"pooled_height": 2, "pooled_width": 2}
    crops = [
        raw("roi_align", {"X": x, "ROIs": group}, spatial_scale=1 / stride, sampling_ratio=2, **size)[0]
        for (x, stride), group in zip(levels, groups, strict=True)
    ]
    (features,) = raw("lod_reset", {"X": paddle.gather(paddle.concat(crops), order), "Y": rois})
    predicted = paddle.matmul(features.reshape([-1, 60]), head) * 0.3
    (scales,) = raw("sequence_expand", {"X": info[:, 2:3], "Y": rois})
    decoded = ops.box_coder(
        rois / scales, VARIANCES, predicted[:, 3:].reshape([-1, 3, 4]), "decode_center_size", False, 1
    )
    (clipped,) = raw("box_clip", {"Input": decoded, "ImInfo": info}, "Output")
    attrs = {"score_threshold": 0.05, "nms_top_k": -1, "keep_top_k": 6, "nms_threshold": 0.4, "normalized": False}
    return [
        [rois, clipped, raw("multiclass_nms", {"BBoxes": clipped, "Scores": F.softmax(predicted[:, :3])}, **attrs)],
        raw("roi_pool", {"X": coarse[:, :2], "ROIs": rois}, "Out Argmax:int64", spatial_scale=0.1, **size)[0],
        raw("psroi_pool", {"X": fine[:, :8], "ROIs": rois}, output_channels=2, spatial_scale=0.2, **size),
    ]


@case(boxes(-7, extent=70), INFO, given([0, 2, 7], "int32"), only="legacy")
def given_groups(rois, info, edges):
    groups = [raw("lod_reset", {"X": rois - 9}, target_lod=[0, 4, 7]), raw("lod_reset", {"X": rois, "Y": edges})]
    return [raw("box_clip", {"Input": group, "ImInfo": info}, "Output") for group in groups]


@case(boxes(-7), floats(-7, 1), given([3, 4], "int32"), boxes(-5), floats(-5, 1), given([4, 1], "int32"))
def collecting(*levels):
    inputs = {"MultiLevelRois": levels[::3], "MultiLevelScores": levels[1::3], "MultiLevelRoIsNum": levels[2::3]}
    inputs = {slot: list(parts) for slot, parts in inputs.items()}
    tied = inputs | {"MultiLevelScores": [paddle.round(scores) for scores in levels[1::3]]}
    variants = [(inputs, 8), (inputs, 100), (tied, 8)]
    return [either("collect_fpn_proposals", own, "FpnRois RoisNum:int32", post_nms_topN=n) for own, n in variants]


@case(floats(-2, 42, 7, 8), boxes(-24, extent=14), given([10, 14], "int32"))
def position_sensitive(x, rois, counts):
    """Whole pixels put many cells' edges on a tie."""
    sizes = {"pooled_height": 3, "pooled_width": 7, "output_channels": 2}
    return [
        [
            either("psroi_pool", {"X": x, "ROIs": rois - 2, "RoisNum": counts}, **sizes, spatial_scale=scale)
            for scale in (1.0, 0.5, 0.3)
        ],
        [ops.roi_pool(x[:, :1], rois - 2, counts, (3, 7), scale) for scale in (1.0, 0.5)],
    ]


@case(
    *(floats(-2, n, 4, low=-0.4, high=0.4) for n in (12, 4)),
    *(floats(-2, n, 3, low=0, high=1) for n in (12, 4)),
    *(boxes(n, extent=50) for n in (12, 4)),
    INFO,
    only="legacy",
)
def retinanet(*x):
    inputs = {"BBoxes": list(x[:2]), "Scores": list(x[2:4]), "Anchors": list(x[4:6]), "ImInfo": x[6]}
    names = ("score_threshold", "nms_top_k", "keep_top_k", "nms_threshold", "nms_eta")
    variants = [(0.5, 10, 100, 0.3, 1.0), (0.8, -1, 100, 0.5, 1.0), (0.05, 1000, 7, 0.8, 0.9)]
    return [raw("retinanet_detection_output", inputs, **dict(zip(names, v, strict=True))) for v in variants]
