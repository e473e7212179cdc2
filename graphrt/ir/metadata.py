"""The keys of a program's metadata that an edit can make untrue."""

CLASS_METADATA = ("labels", "character", "names", "id2label", "label2id", "classes", "num_classes")
"""The keys under which files list what their classes mean."""

PREPROCESSING, TOKENIZER, TASK = "graphrt.preprocessing", "graphrt.tokenizer", "graphrt.task"

INPUT_METADATA = (PREPROCESSING, TOKENIZER)
"""The part of a recipe that holds while the inputs stay. `TASK` holds while the outputs stay."""
