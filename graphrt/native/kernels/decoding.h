// What a decoder does around its attention: rotary embeddings, and a cache that grows.
#pragma once

#include "base/tensor.h"

namespace graphrt {

// Pairs among the first 2 * `pairs` elements of a row turn: neighbours if `interleaved`, and else the two halves.
struct Rotation {
  Index pairs;
  bool interleaved;
  Index second;  // How much further in `cos` and `sin` the values for a pair's second element lie.
};

// All four have the same leading dims, and dense rows.
void rotate(const Tensor& x, const Tensor& cos, const Tensor& sin, Rotation rotation, const Tensor& y);

// Each sample of `y` gets its `past` up to its start, then `added`, then zeros. All are [batch, heads, time, width]
// with dense rows, and `y` is dense.
void extend_cache(const std::optional<Tensor>& past, const Tensor& added, const Index* starts, const Tensor& y);

}  // namespace graphrt
