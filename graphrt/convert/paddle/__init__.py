"""Paddle inference models and state dicts. Reading and writing them does not need Paddle."""

from graphrt.convert.paddle.export import export_weights
from graphrt.convert.paddle.importer import import_paddle
from graphrt.convert.paddle.state_dict import read_state_dict

__all__ = ["export_weights", "import_paddle", "read_state_dict"]
