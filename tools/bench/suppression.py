"""Non-maximum suppression of 8,400 boxes in 80 classes, beside onnxruntime's.

usage: python -m tools.bench suppression

Paddle's multiclass_nms is timed in graphrt, and in onnxruntime as the ONNX that graphrt writes for it.
"""

import statistics
import time

import numpy as np
import onnxruntime

import graphrt
from graphrt.convert.load import as_onnx

BOXES, CLASSES, ROUNDS, CALLS, PAUSE = 8400, 80, 5, 5, 0.3
SHARPNESS = {"130 candidates in a class": 300, "2,000 candidates in a class": 17}


def program_of(kind):
    b = graphrt.Builder()
    operands = b.input("boxes", [1, BOXES, 4], "float32"), b.input("scores", [1, CLASSES, BOXES], "float32")
    if kind == "non_max_suppression":
        b.output("kept", b.op(kind, *operands, [1000], np.float32([0.7]), np.float32([0.01])))
    else:
        rule = {"score_threshold": 0.01, "iou_threshold": 0.7, "per_class": 1000, "per_image": 100}
        b.output("kept", b.ops(kind, *operands, **rule, outputs=4)[2])
    return b.build()


def seconds(call):
    time.sleep(PAUSE)
    call()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS


def compare(kind, feed):
    model = graphrt.Model(program := program_of(kind))
    session = onnxruntime.InferenceSession(as_onnx(program, {}, None).proto().SerializeToString())
    calls = lambda: model.run(feed)["kept"], lambda: session.run(None, feed)[0]
    np.testing.assert_array_equal(*(call() for call in calls))
    rounds = [[seconds(call) for call in calls] for _ in range(ROUNDS)]
    return *np.median(rounds, 0) * 1e3, statistics.median(ours / theirs for ours, theirs in rounds)


def main():
    rng = np.random.default_rng(0)
    corners = rng.random((1, BOXES, 2)) * 600
    boxes = np.concatenate([corners, corners + rng.random((1, BOXES, 2)) * 100 + 5], -1).astype("float32")
    for case, power in SHARPNESS.items():
        feed = {"boxes": boxes, "scores": (rng.random((1, CLASSES, BOXES)) ** power).astype("float32")}
        for kind in ("non_max_suppression", "multiclass_nms"):
            print(
                "{}, {}: graphrt {:.2f} ms, onnxruntime {:.2f} ms, ratio {:.2f}".format(
                    kind, case, *compare(kind, feed)
                )
            )


if __name__ == "__main__":
    main()
