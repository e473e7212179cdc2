"""Language models: what their graphs and files say, decoding, and training. `../language_model.py` is their task."""
