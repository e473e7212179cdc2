"""Edits of a model. Each returns a new one, with the device, options and metadata of the old, which stays as it is."""

from graphrt.edit.batch import free_batch
from graphrt.edit.chaining import chain
from graphrt.edit.cutting import cut
from graphrt.edit.dequantizing import dequantize
from graphrt.edit.head import resize_head
from graphrt.edit.quantizing import quantize
from graphrt.edit.size import free_size

__all__ = ["chain", "cut", "dequantize", "free_batch", "free_size", "quantize", "resize_head"]
