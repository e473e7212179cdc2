"""One file per family of ONNX ops. `registry.FAMILIES` lists them."""
