"""Random detections, and their mAP by graphrt and by pycocotools."""

import contextlib
import io

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from graphrt.tasks.detection.precision import Found, Tally

CLASSES = 4  # The last has no objects.


def random_case(seed, pictures):
    """(detections, labels, boxes, crowds) for each picture. Scores and overlaps tie, and some have too many boxes."""
    rng, case = np.random.default_rng(seed), []
    for _ in range(pictures):
        count = rng.choice([0, 3, 12])
        low = rng.integers(0, 40, (count, 2))
        boxes, labels = np.hstack([low, low + rng.integers(8, 30, (count, 2))]) * 1.0, rng.integers(0, 3, count)
        near = rng.integers(0, count + 1, rng.choice([0, 10, 40, 500]))
        guesses = np.vstack([boxes, [5, 5, 25, 25]])[near] + rng.integers(-3, 4, (len(near), 4))
        named = np.where(rng.random(len(near)) < 0.8, np.append(labels, 0)[near], rng.integers(0, CLASSES, len(near)))
        case.append(
            (Found(named, -np.sort(-rng.random(len(near)).round(2)), guesses), labels, boxes, rng.random(count) < 0.15)
        )
    return case


def tallied(case):
    tally = Tally()
    for picture in case:
        tally.add(*picture)
    means = np.mean(list(tally.precisions().values()), 0)
    return means.mean(), means[0]


def by_pycocotools(case):
    def entry(image, label, box):
        return {"image_id": image, "category_id": int(label), "bbox": [*box[:2], *(box[2:] - box[:2])]}

    objects, found = [], []
    for image, (guesses, *truth) in enumerate(case):
        found += [entry(image, label, box) | {"score": score} for label, score, box in zip(*guesses, strict=True)]
        for label, box, crowd in zip(*truth, strict=True):
            objects.append(entry(image, label, box) | {"id": len(objects) + 1, "iscrowd": int(crowd), "area": 1})
    listed = {"images": len(case), "categories": CLASSES}
    return judged(
        {key: [{"id": n} for n in range(count)] for key, count in listed.items()} | {"annotations": objects}, found
    )


def judged(dataset, found):
    """The mAP over all overlaps, and at 0.5."""
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {"info": {}} | dataset
        truth.createIndex()
        judge = COCOeval(truth, truth.loadRes(found), "bbox")
        judge.evaluate(), judge.accumulate(), judge.summarize()
    return tuple(judge.stats[:2])
