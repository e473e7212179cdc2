"""The kernel table and the built-in ops, a folder for each family. Importing this package registers them."""

from graphrt.kernels.classical import features, text, trees
from graphrt.kernels.detection import boxes, regions, selection
from graphrt.kernels.elementwise import arithmetic, cast, unary
from graphrt.kernels.flow import calls, control, sequence
from graphrt.kernels.images import patches, pictures, resize, sample
from graphrt.kernels.layers import attention, conv, decoding, linalg, loss, norm, pool, rnn
from graphrt.kernels.quantized import embedding, gguf, packing, quantize
from graphrt.kernels.tensors import dynamic, index, random, rearrange, reduce, shape, signal
