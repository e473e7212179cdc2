// The backward passes of activations, softmax and the normalisations.
#include <cmath>

#include "base/memory.h"
#include "base/threads.h"
#include "kernels/dot.h"
#include "kernels/functions.h"
#include "kernels/gradients.h"

namespace graphrt {
namespace {

INLINE Vec through_relu(Vec g, Vec x, float, float) { return x <= 0.f ? Vec{} : g; }
INLINE Vec through_clip(Vec g, Vec x, float low, float high) { return ((x <= low) | (x >= high)) ? Vec{} : g; }
INLINE Vec through_leaky_relu(Vec g, Vec x, float alpha, float) { return x > 0.f ? g : g * alpha; }

INLINE Vec through_hard_swish(Vec g, Vec x, float alpha, float beta) {
  const Vec gate = x * alpha + beta;
  return g * (clamp(gate, 0, 1) + through_clip(x * alpha, gate, 0, 1));
}

INLINE Vec through_silu(Vec g, Vec x, float, float) {
  const Vec gate = sigmoid(x);
  return g * (gate + x * gate * (1.f - gate));
}

INLINE Vec through_gelu(Vec g, Vec x, float, float) {
  if (kHasPieces) return g * from_pieces(kGeluSlope, x);
  return g * (0.5f + 0.5f * erf(x * 0.707106781f) + x * 0.398942280f * quick_exp(-0.5f * x * x));
}

INLINE Vec through_gelu_tanh(Vec g, Vec x, float, float) {
  const Vec gate = sigmoid(x * (x * x * 0.0713548163f + 1.59576912f));
  return g * (gate + x * gate * (1.f - gate) * (x * x * 0.214064449f + 1.59576912f));
}

template <auto through>
void slope(const float* cotangent, const float* x, Index count, float alpha, float beta, float* y) {
  for_vectors(count, [=](Index i, Index lanes) ALWAYS {
    store(y + i, through(load(cotangent + i, lanes), load(x + i, lanes), alpha, beta), lanes);
  });
}

constexpr std::pair<std::string_view, Slope> kSlopes[] = {
    {"relu", slope<through_relu>},
    {"clip", slope<through_clip>},
    {"leaky_relu", slope<through_leaky_relu>},
    {"hard_swish", slope<through_hard_swish>},
    {"silu", slope<through_silu>},
    {"gelu", slope<through_gelu>},
    {"gelu_tanh", slope<through_gelu_tanh>},
};

template <class Term>
INLINE float sum_of(Index length, Term term) {
  Vec even{}, odd{};
  Index i = 0;
  for (; i + 2 * kLanes <= length; i += 2 * kLanes) even += term(i, kLanes), odd += term(i + kLanes, kLanes);
  for (; i < length; i += kLanes) even += keep(term(i, length - i), length - i, 0);
  return sum_lanes(even + odd);
}

constexpr Index kCached = 2048;  // Elements at a time.

// Meanwhile it fetches as many more.
void widen_bfloat16(const float* from, Index count, float* to) {
  for_vectors(count, [=](Index i, Index lanes) ALWAYS {
    prefetch(reinterpret_cast<uintptr_t>(from) + (count + i) * 2);
    store(to + i, load_values<true>(from, i, lanes), lanes);
  });
}

INLINE void add_to(float* sums, Vec v, Index lanes) { store(sums, load(sums, lanes) + v, lanes); }

// Call `task(first, last, partial)` on bands of rows. Each adds to `width` sums of its own, and `sums` gets the totals.
template <class Task>
void sum_over_bands(Index rows, Index columns, Index width, float* sums, const Task& task) {
  const Index band = std::max<Index>(32, 8192 / columns), bands = ceil_div(rows, band);
  const Buffer partial(bands * width);
  parallel_for(bands, 1.0 * rows * columns, [&](Index i) {
    const FlushSubnormals flush;
    std::fill_n(partial.data() + i * width, width, 0.f);
    task(i * band, std::min(rows, (i + 1) * band), partial.data() + i * width);
  });
  if (sums) reduce(partial.data(), {1, bands, width}, Reduction::kSum, sums);
}

}  // namespace

Slope find_slope(std::string_view name) {
  for (auto [known, function] : kSlopes) {
    if (known == name) return function;
  }
  return nullptr;
}

void activation_gradient(Slope slope, float alpha, float beta, Values cotangent, const float* x, Index rows,
                         Index columns, float* y, float* sums) {
  sum_over_bands(rows, columns, columns, sums, [=](Index first, Index last, float* partial) {
    thread_local Scratch<float> room;
    const Index at_once = std::max<Index>(kCached / columns, 1);
    float* const wide = cotangent.is_rounded ? room.reserve(2 * at_once * columns) : nullptr;
    for (Index start = first * columns; start < last * columns; start += at_once * columns) {
      const Index count = std::min(at_once * columns, last * columns - start);
      float* const found = wide ? wide : y + start;
      if (wide) {
        widen_bfloat16(cotangent.data + start / 2, count, wide), widen_bfloat16(x + start / 2, count, wide + count);
        slope(wide, wide + count, count, alpha, beta, wide);
        round_run(wide, count, reinterpret_cast<uint16_t*>(y) + start);
      } else {
        slope(cotangent.data + start, x + start, count, alpha, beta, found);
      }
      for (Index at = 0; sums && at < count; at += columns) {
        for_vectors(columns, [&](Index i, Index lanes) { add_to(partial + i, load(found + at + i, lanes), lanes); });
      }
    }
  });
}

void activate_rounded(const Step& step, const float* x, Index count, float* y) {
  parallel_for(ceil_div(count, kCached), 0.5 * count, [&](Index part) {
    alignas(64) float wide[kCached];
    const Index start = part * kCached, some = std::min(kCached, count - start);
    widen_bfloat16(x + start / 2, some, wide);
    apply_in_place(step, wide, some);
    round_run(wide, some, reinterpret_cast<uint16_t*>(y) + start);
  });
}

void softmax_gradient(const float* cotangent, const float* y, Index rows, Index length, float* for_x) {
  parallel_ranges(rows, 30 + 3.0 * length / kLanes, [=](Index first, Index last) {
    const FlushSubnormals flush;
    for (Index at = first * length; at < last * length; at += length) {
      const float *g = cotangent + at, *p = y + at;
      if (std::isnan(*p)) {
        std::fill_n(for_x + at, length, 0.f);
        continue;
      }
      const float mean = sum_of(length, [&](Index i, Index lanes) { return load(g + i, lanes) * load(p + i, lanes); });
      for_vectors(length, [&](Index i, Index lanes) {
        store(for_x + at + i, load(p + i, lanes) * (load(g + i, lanes) - mean), lanes);
      });
    }
  });
}

// The statistics are computed again, while the row is in the cache.
void normalize_gradient(const float* cotangent, const float* x, Index rows, Index length, bool centre, float epsilon,
                        const float* scale, float* for_x, float* sums) {
  sum_over_bands(rows, length, 2 * length, sums, [=](Index first, Index last, float* partial) {
    for (Index at = first * length; at < last * length; at += length) {
      const float *g = cotangent + at, *row = x + at;
      auto mean_of = [&](auto term) { return sum_of(length, term) / length; };
      const float mean = centre ? mean_of([&](Index i, Index n) { return load(row + i, n); }) : 0;
      auto centred = [&](Index i, Index n) { return load(row + i, n) - mean; };
      auto scaled = [&](Index i, Index n) { return scale ? load(g + i, n) * load(scale + i, n) : load(g + i, n); };
      const float variance = mean_of([&](Index i, Index n) { return centred(i, n) * centred(i, n); });
      const float inverse = 1 / std::sqrt(variance + epsilon), shift = centre ? mean_of(scaled) : 0;
      const float along = mean_of([&](Index i, Index n) { return scaled(i, n) * centred(i, n); }) * inverse;
      for_vectors(length, [&](Index i, Index lanes) ALWAYS {
        const Vec normal = centred(i, lanes) * inverse;
        add_to(partial + i, load(g + i, lanes) * normal, lanes);
        add_to(partial + length + i, load(g + i, lanes), lanes);
        store(for_x + at + i, (scaled(i, lanes) - shift - normal * along) * inverse, lanes);
      });
    }
  });
}

}  // namespace graphrt
