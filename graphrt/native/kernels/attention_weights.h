// Which keys a query sees, and how much of each: what the kernels of attention share.
#pragma once

#include "kernels/attention.h"

namespace graphrt {

constexpr Index kKeysAhead = 16;  // Keys and values are read once, mostly from memory.

struct Span {
  Index begin, end;
};

// The keys that a query sees. Neither end falls from one query to the next.
inline Span span_of(const Attention& attention, Index head, Index query) {
  if (!attention.rules) return {0, attention.k.shape.from_end(1)};
  const Rules& rules = *attention.rules;
  const Index sample = head / rules.heads, place = rules.offsets[sample] + query;
  const Index end = std::clamp<Index>(place + rules.after + 1, 0, rules.lengths[sample]);
  return {std::clamp<Index>(place - rules.before, 0, end), end};
}

inline Matrix mask_of(const Attention& attention, Index head) {
  return attention.mask ? matrix_of(*attention.mask, head) : Matrix{};
}

inline const float* shifts_of(const Matrix& mask, Index query, Index key = 0) {
  return mask.data ? mask.data + query * mask.row_stride + key * mask.column_stride : nullptr;
}

// So many heads in a row have the same keys and values.
inline Index sharing_of(const Attention& attention) {
  const bool shared = attention.k.rank() > 2 && !attention.k.strides.from_end(3) && !attention.v.strides.from_end(3);
  return shared ? attention.k.shape.from_end(3) : 1;
}

// One query's products with the keys become its scores, of which it gives the largest. The row has room for whole
// vectors.
float scale_and_mask(float* scores, Index keys, const Attention& attention, const float* mask, Index mask_stride);

// A query's products with the keys that it sees become weights, which are not divided by their sum. That is left to
// the result, which is smaller, so this gives the factor. The row has a vector's room after its end.
float weigh(const Attention& attention, const Matrix& mask, Index head, Index query, Span span, float* row);

}  // namespace graphrt
