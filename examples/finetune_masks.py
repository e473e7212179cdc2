"""Make a segmenter of three kinds of shape from PP-OCR's text finder, with images/ and masks/.

    python examples/finetune_masks.py build/examples/masks

The model is the one in the rapidocr package. The pictures are drawn here.
"""

from pathlib import Path

import numpy as np
import onnxruntime
from detecting import SHAPES, from_package, outlined
from finetuning import conclude, enter_folder, run
from PIL import Image, ImageDraw
from sklearn.metrics import jaccard_score

CLASSES = ["background", *SHAPES]


def with_masks(count, seed):
    for picture, objects in outlined(count, seed, scale=0.5):
        mask = Image.new("L", picture.size)
        for name, corners in objects:
            ImageDraw.Draw(mask).polygon(corners, CLASSES.index(name))
        yield picture, mask


def main():
    enter_folder(__doc__)
    from_package("rapidocr", "models/PP-OCRv6_det_small.onnx", "finder.onnx")
    for folder in ("data/images", "data/masks"):
        Path(folder).mkdir(parents=True, exist_ok=True)
    for number, (picture, mask) in enumerate(with_masks(250, seed=0)):
        picture.save(f"data/images/{number}.jpg", quality=90)
        mask.save(f"data/masks/{number}.png")
    Path("data/classes.txt").write_text("\n".join(CLASSES))

    run("graphrt finetune finder.onnx --data data -o mine.onnx --plot curves.png")
    run("graphrt predict mine.onnx data/images/0.jpg data/images/1.jpg --draw seen -o masks.jsonl")

    session, true, found = onnxruntime.InferenceSession("mine.onnx"), [], []
    for picture, mask in with_masks(60, seed=1):
        pixels = np.asarray(picture.resize((160, 160), Image.BILINEAR), "float32") / 255
        chances = session.run(None, {"x": pixels.transpose(2, 0, 1)[None]})[0][0]
        planes = [Image.fromarray(plane).resize(picture.size, Image.BILINEAR) for plane in chances]
        true.append(np.ravel(mask))
        found.append(np.argmax(planes, 0).ravel())
    figure = jaccard_score(np.concatenate(true), np.concatenate(found), average="macro")
    conclude(f"onnxruntime reaches a mean IoU of {figure:.3f} on new pictures.", figure >= 0.9)


if __name__ == "__main__":
    main()
