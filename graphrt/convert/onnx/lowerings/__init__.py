"""One file per family of ONNX ops. Importing this package registers them."""
