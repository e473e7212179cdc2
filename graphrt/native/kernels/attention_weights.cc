#include "kernels/attention_weights.h"

#include "kernels/softmax.h"

namespace graphrt {

float scale_and_mask(float* scores, Index keys, const Attention& attention, const float* mask, Index mask_stride) {
  const float scale = attention.scale;
  const bool replaces = attention.replaces;
  const auto change = [=](auto function) ALWAYS {
    return largest_along(keys, [=](Index i, Index lanes) ALWAYS {
      const Vec score = function(load(scores + i) * scale, i, lanes);
      return store(scores + i, score), score;
    });
  };
  if (!mask) return change([](Vec scaled, Index, Index) ALWAYS { return scaled; });
  if (mask_stride && !replaces)
    return change([=](Vec scaled, Index i, Index lanes) ALWAYS { return scaled + load(mask + i, lanes); });
  return change([=](Vec scaled, Index i, Index lanes) ALWAYS {
    const Vec shift = mask_stride ? load(mask + i, lanes) : splat(*mask);
    return !replaces ? scaled + shift : shift != 0.f ? shift : scaled;
  });
}

float weigh(const Attention& attention, const Matrix& mask, Index head, Index query, Span span, float* row) {
  const Rules* rules = attention.rules;
  float* scores = row + span.begin;
  Index count = span.end - span.begin;
  if (rules && rules->softcap > 0) {  // The scale is applied afterwards.
    const float cap = rules->softcap / attention.scale;
    for_vectors(count, [=](Index i, Index) { store(scores + i, tanh(load(scores + i) / cap) * cap); });
  }
  float top = scale_and_mask(scores, count, attention, shifts_of(mask, query, span.begin), mask.column_stride);
  if (rules && std::all_of(scores, scores + count, [](float score) { return score == -kInfinity; })) {
    return std::fill_n(scores, count, 0.f), 1;
  }
  if (rules && rules->sinks) top = std::max(top, scores[count++] = rules->sinks[head % rules->heads]);
  const float inverse = 1 / exponentiate_row(scores, count, top, scores);
  if (attention.zero_nan && inverse != inverse) return std::fill_n(scores, count, 0.f), 1;
  return inverse;
}

}  // namespace graphrt
