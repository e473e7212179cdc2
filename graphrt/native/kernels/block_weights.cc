// Packing the weights that `block_matmul` reads.
#include "base/threads.h"
#include "kernels/blocks.h"
#include "kernels/panels.h"

namespace graphrt {

WordPanels::WordPanels(const Tensor& rows, Index words, Index planes)
    : words_(words / planes), plane_size_(round_up(rows.shape[0], kPanel) * words_), buffer_(planes * plane_size_) {
  const Index count = rows.shape[0], pitch = rows.shape[1] * rows.itemsize;
  parallel_ranges(round_up(count, kPanel), 2.0 * words, [&](Index first, Index last) {
    for (Index row = first; row < last; row++) {
      int32_t* to = buffer_.data<int32_t>() + row / kPanel * kPanel * words_ + row % kPanel;
      const Index bytes = row < count ? pitch : 0;
      for (Index at = 0; at < 4 * words; to += kPanel) {
        for (Index plane = 0; plane < planes; plane++, at += 4) {
          int32_t word = 0;
          if (at + 4 <= bytes) {
            std::memcpy(&word, rows.data + row * pitch + at, 4);
          } else if (at < bytes) {
            std::memcpy(&word, rows.data + row * pitch + at, bytes - at);
          }
          to[plane * plane_size_] = word;
        }
      }
    }
  });
}

BlockWeights::BlockWeights(const Tensor& codes, const Tensor& scales, const std::optional<Tensor>& zeros, Index depth,
                           int bits, Index block)
    : depth(depth),
      columns(codes.shape[0]),
      block(block),
      bits(bits),
      step(bits == 4 && block % 32 == 0 ? 32 : 16),
      steps(ceil_div(depth, step)),
      codes(codes, steps * step * bits / 32, step * bits / 32),
      scales(scales, scales.shape[1]) {
  if (zeros && zeros->itemsize == 4) float_zeros = WordPanels(*zeros, scales.shape[1]);
  if (zeros && zeros->itemsize == 1) packed_zeros = WordPanels(*zeros, ceil_div(scales.shape[1] * bits, 32));
}

}  // namespace graphrt
