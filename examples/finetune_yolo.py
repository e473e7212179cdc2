"""Teach a YOLOv8n export three new classes, from data in YOLO's format.

    python examples/finetune_yolo.py build/examples/yolo

The model is the one in the nudenet package. The pictures are drawn here.
"""

import ast
from pathlib import Path

import numpy as np
import onnxruntime
from detecting import SHAPES, from_package, map50_on_new_pictures, saved, suppressed
from finetuning import conclude, enter_folder, run
from PIL import Image, ImageOps


def write_data():
    Path("labels").mkdir(exist_ok=True)
    for path, size, objects in saved("images"):
        with open(f"labels/{path.stem}.txt", "w") as file:
            for name, box in objects:
                low, high = np.reshape(box, (2, 2)) / size
                print(list(SHAPES).index(name), *(low + high) / 2, *high - low, file=file)
    Path("data.yaml").write_text(f"train: images\nnames: [{', '.join(SHAPES)}]\n")


def main():
    enter_folder(__doc__)
    from_package("nudenet", "320n.onnx", "yolov8n.onnx")
    write_data()

    run("graphrt finetune yolov8n.onnx --data data.yaml -o mine.onnx --plot curves.png")
    run("graphrt predict mine.onnx images/0.jpg images/1.jpg --draw seen")

    session = onnxruntime.InferenceSession("mine.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    names, (side, _) = (ast.literal_eval(metadata[key]) for key in ("names", "imgsz"))

    def detect(picture):
        pixels = np.asarray(ImageOps.pad(picture, (side, side), Image.BILINEAR, (114,) * 3), "float32") / 255
        rows = session.run(None, {"images": pixels.transpose(2, 0, 1)[None]})[0][0].T
        scale = max(picture.size) / side
        centres, sizes = (rows[:, :2] - side / 2) * scale + np.divide(picture.size, 2), rows[:, 2:4] * scale
        return suppressed(np.hstack([centres - sizes / 2, centres + sizes / 2]), rows[:, 4:], names.values(), 0.7)

    figure = map50_on_new_pictures(detect)
    conclude(f"onnxruntime reaches an mAP50 of {figure:.3f} on new pictures.", figure >= 0.9)


if __name__ == "__main__":
    main()
