// Products with weights in GGUF's block formats, which are decoded as they are read.
#pragma once

#include <string_view>

#include "kernels/elementwise.h"

namespace graphrt {

struct GgufFormat {
  Index numbers, bytes;  // Of a block.
  void (*decode)(const uint8_t* blocks, Index count, float* to);
};

std::optional<GgufFormat> find_gguf_format(std::string_view name);

// y = epilogue(x w). `blocks` has a row for each of the `columns` outputs.
void gguf_matmul(const Matrix& x, const GgufFormat& format, const uint8_t* blocks, Index columns,
                 const Epilogue& epilogue, float* y);

}  // namespace graphrt
