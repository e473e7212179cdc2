// softmax(q k * scale + mask) v, a few queries at a time, so that the scores never leave the cache.
#pragma once

#include "kernels/gemm.h"

namespace graphrt {

// What the op `attention` adds. Query i of a sample lies at key offset + i. It sees `before` keys before that and
// `after` keys after it, of the sample's first `length`. If it sees none, or only scores of -inf, it gives zeros.
struct Rules {
  Index heads;  // Of a sample.
  const Index *offsets, *lengths;
  Index before, after;
  const float* sinks;  // One more score for each head, or null.
  float softcap;       // If positive, scores are squeezed to within this by tanh.
};

// All tensors have the same leading dims. The last of `q` and of `y` has unit stride, and that of `mask` 1 or 0.
struct Attention {
  Tensor q;                    // [..., queries, width]
  Tensor k;                    // [..., width, keys]
  Tensor v;                    // [..., keys, values]
  std::optional<Tensor> mask;  // [..., queries, keys]
  float scale;
  bool replaces;  // Whether an element of the mask that is not 0 takes the score's place, and is not added.
  bool zero_nan;  // Whether weights that are NaN, as those of a query that sees no key, count as 0.
  const Rules* rules = nullptr;
  bool may_round = false;  // The operands of its products, to bfloat16.

  // That of the packed keys and values. Smaller products gain nothing by rounding.
  Format format() const {
    const bool is_large = std::min({q.shape.from_end(2), q.shape.from_end(1), k.shape.from_end(1)}) >= 16;
    return may_round && is_large ? rounded_format() : Format::kFloat32;
  }
};

// For so few queries that packing the keys and values would not pay. It says whether it took them.
bool attend_in_place(const Attention& attention, const Tensor& y);

void attend(const Attention& attention, const Tensor& y);

}  // namespace graphrt
