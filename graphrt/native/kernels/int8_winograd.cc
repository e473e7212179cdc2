#include "kernels/int8_winograd.h"

#include <utility>

#include "base/threads.h"
#include "kernels/int8_tiles.h"

namespace graphrt {
namespace {

constexpr Index kEdge = 4, kPoints = kEdge * kEdge, kColumns = 64, kBandTiles = 24;
constexpr Index kShorts = 16;       // Channels that are transformed at a time.
constexpr Index kMostInputs = 512;  // The sums come out four times too large, and must fit 32 bits even so.

constexpr Index kAtOnce = std::min(kShorts / 2, kLanes);  // Outputs whose weights are transformed at a time.

using Shorts = int16_t __attribute__((vector_size(2 * kShorts)));

// PairDot, for weights that have 16 bits already.
struct WideDot : PairDot {
  static constexpr int kTerms = 4;  // Bytes.
  static INLINE IntVec load(const int8_t* w) { return QuadDot::load(w); }
};

// Each of these three is for one axis, on every `step`-th of some values, in place.
INLINE void from_inputs(Shorts* d, int step) {
  const Shorts a = d[0], b = d[step], c = d[2 * step], e = d[3 * step];
  d[0] = a - c, d[step] = b + c, d[2 * step] = c - b, d[3 * step] = b - e;
}

// Doubled, so that they stay whole numbers.
INLINE void from_taps(Shorts* g, int step) {
  const Shorts a = g[0], b = g[step], c = g[2 * step];
  g[0] = a + a, g[step] = a + b + c, g[2 * step] = a - b + c, g[3 * step] = c + c;
}

INLINE void to_outputs(BitsVec* m, int step) { m[0] += m[step] + m[2 * step], m[step] -= m[2 * step] + m[3 * step]; }

// The words of `count` outputs for two inputs, whose first code is at `from`. Point p goes to to[p * pitch].
void transform_taps(const Tensor& w, const char* from, uint8_t flip, const int32_t* zeros, Index count, int16_t* to,
                    Index pitch) {
  const Index output_stride = w.strides[1], input_stride = w.strides[2], down = w.strides[4], along = w.strides[5];
  Shorts g[kPoints] = {};
  for (Index i = 0; i < 2 * count; i++) {
    const char* codes = from + i / 2 * output_stride + i % 2 * input_stride;
    const int16_t zero = flip + (zeros ? zeros[i / 2] : 0);
    UNROLL
    for (int tap = 0; tap < 9; tap++) {
      g[tap / 3 * kEdge + tap % 3][i] = static_cast<uint8_t>(codes[tap / 3 * down + tap % 3 * along] ^ flip) - zero;
    }
  }
  for (int row = 0; row < 3; row++) from_taps(g + row * kEdge, 1);
  for (int column = 0; column < kEdge; column++) from_taps(g + column, kEdge);
  for (Index p = 0; p < kPoints; p++) std::memcpy(to + p * pitch, &g[p], 4 * kAtOnce);
}

}  // namespace

// Whole lines of tiles of one image, so that their outputs follow one another in the result.
class Int8WinogradFilter::Band {
 public:
  Band(const Int8WinogradFilter& filter, const Window& window, Index lines)
      : filter_(filter),
        window_(window),
        across_(ceil_div(window[2].count, 2)),
        in_pitch_(odd_pitch(lines * across_ * filter.inputs_ / 2)),
        out_pitch_(odd_pitch(lines * across_ * kPanel)) {
    thread_local Scratch<int32_t> room;
    in_ = room.reserve(kPoints * (in_pitch_ + out_pitch_) + 2 * lines * window[2].count * kColumns);
    out_ = in_ + kPoints * in_pitch_, sums_ = out_ + kPoints * out_pitch_;
  }

  // For `rows` of the result from `top` on.
  void read(const Tensor& x, uint8_t flip, int16_t zero, Index sample, Index top, Index rows) {
    first_ = (sample * window_[1].count + top) * window_[2].count, rows_ = rows, tiles_ = ceil_div(rows, 2) * across_;
    for (Index tile = 0; tile < tiles_; tile++) {
      const Index y = window_[1].start(top + tile / across_ * 2), left = window_[2].start(tile % across_ * 2);
      const char* pixels[kPoints];
      for (Index p = 0; p < kPoints; p++) {
        const Index row = y + p / kEdge, column = left + p % kEdge;
        const bool inside = window_[1].holds(row) && window_[2].holds(column);
        pixels[p] = inside ? x.data + sample * x.strides[0] + row * x.strides[2] + column * x.strides[3] : nullptr;
      }
      transform_tile(pixels, flip, zero, in_ + tile * filter_.inputs_ / 2);
    }
  }

  void multiply_and_finish(Index first, const Int8Ending& ending) const {
    const Index columns = std::min(kColumns, filter_.outputs_ - first), stride = round_up(columns, kLanes);
    for (Index at = 0; at < stride; at += kPanel) {
      const Index width = std::min(kPanel, stride - at), words = filter_.inputs_ / 2;
      static constexpr int32_t kZeros[kPanel] = {};
      for (Index p = 0; p < kPoints; p++) {
        const auto* w = reinterpret_cast<const int8_t*>(filter_.panel(first + at, p));
        DotTiles<WideDot, kShorts / 2>().multiply(
            {in_ + p * in_pitch_, words, words, w, nullptr, kZeros, out_ + p * out_pitch_, kPanel, {}, {}}, tiles_,
            width);
      }
      restore_outputs(&filter_.bias_[first + at], width, sums_ + at, stride);
    }
    ending.finish({sums_, stride, first_, rows_ * window_[2].count, first, columns}, filter_.outputs_);
  }

 private:
  // A pixel of padding is null.
  void transform_tile(const char* const (&pixels)[kPoints], uint8_t flip, int16_t zero, int32_t* to) const {
    const Index inputs = filter_.inputs_, pitch = in_pitch_;
    for (Index channel = 0; channel < inputs; channel += kShorts, to += kShorts / 2) {
      Shorts d[kPoints];
      UNROLL
      for (int p = 0; p < kPoints; p++) {
        Shorts codes = zero + Shorts{};
        if (pixels[p])
          widen_codes<PairDot>(reinterpret_cast<const uint8_t*>(pixels[p]) + channel, flip,
                               reinterpret_cast<int16_t*>(&codes));
        d[p] = codes - zero;
      }
      UNROLL
      for (int i = 0; i < kEdge; i++) from_inputs(d + i * kEdge, 1);
      UNROLL
      for (int i = 0; i < kEdge; i++) from_inputs(d + i, kEdge);
      UNROLL
      for (int p = 0; p < kPoints; p++) std::memcpy(to + p * pitch, &d[p], sizeof(Shorts));
    }
  }

  void restore_outputs(const int32_t* bias, Index width, int32_t* to, Index stride) const {
    const Index across = window_[2].count, pitch = out_pitch_, rows = rows_;
    const int32_t* from = out_;
    for (Index y = 0; y < rows; y += 2) {
      for (Index x = 0; x < across; x += 2, from += kPanel) {
        for (Index lane = 0; lane < width; lane += kLanes) {
          BitsVec m[kPoints];
          UNROLL
          for (int p = 0; p < kPoints; p++) m[p] = reinterpret_cast<BitsVec>(IntVec(words_at(from + p * pitch + lane)));
          UNROLL
          for (int i = 0; i < kEdge; i++) to_outputs(m + i, kEdge);
          to_outputs(m, 1), to_outputs(m + kEdge, 1);
          UNROLL
          for (int i = 0; i < 4; i++) {
            if (y + i / 2 == rows || x + i % 2 == across) continue;
            const IntVec sums = reinterpret_cast<IntVec>(m[i / 2 * kEdge + i % 2]) >> 2;
            words_at(to + ((y + i / 2) * across + x + i % 2) * stride + lane) =
                wrapping_sum(sums, words_at(bias + lane));
          }
        }
      }
    }
  }

  const Int8WinogradFilter& filter_;
  const Window& window_;
  Index across_, in_pitch_, out_pitch_, first_ = 0, rows_ = 0, tiles_ = 0;
  int32_t *in_, *out_, *sums_;
};

// Layers with more weights are the last of a network, on images too small to pay for the larger form.
bool Int8WinogradFilter::pays(const Tensor& w, const Window& window, Unit unit) {
  const auto is_plain_3 = [](const Axis& axis) { return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1; };
  const Index outputs = w.shape[1], inputs = w.shape[2];
  if (unit == Unit::kTiles || has_quad_dot() || w.shape[0] > 1 || !is_plain_3(window[1]) || !is_plain_3(window[2]))
    return false;
  return inputs % kShorts == 0 && inputs <= kMostInputs && std::min(inputs, outputs) >= 32 &&
         inputs * outputs <= 256 * 256;
}

int16_t* Int8WinogradFilter::panel(Index column, Index point) const {
  const Index width = std::min(kPanel, round_up(outputs_ - column, kLanes));
  return weights_.data<int16_t>() + (column * kPoints + point * width) * inputs_;
}

Int8WinogradFilter::Int8WinogradFilter(const Tensor& w, Type type, const int32_t* zeros, const int32_t* bias)
    : inputs_(w.shape[2]),
      outputs_(w.shape[1]),
      weights_(kPoints * inputs_ * round_up(outputs_, kLanes), sizeof(int16_t)),
      bias_(round_up(outputs_, kLanes)) {
  if (bias) std::copy_n(bias, outputs_, bias_.begin());
  parallel_for(ceil_div(outputs_, kPanel), 60.0 * inputs_ * outputs_, [&](Index index) {
    const Index first = index * kPanel, width = std::min(kPanel, round_up(outputs_ - first, kLanes));
    for (Index input = 0; input < inputs_; input += 2) {
      for (Index output = first; output < first + width; output += kAtOnce) {
        const Index known = std::min(output, outputs_);
        transform_taps(w, w.data + known * w.strides[1] + input * w.strides[2], type == Type::kInt8 ? 128 : 0,
                       zeros ? zeros + known : nullptr, std::min(kAtOnce, outputs_ - known),
                       panel(first, 0) + input * width + 2 * (output - first), width * inputs_);
      }
    }
  });
}

// A thread transforms a band once for all the columns that it takes.
void Int8WinogradFilter::convolve(const Tensor& x, Type type, int32_t zero, const Window& window,
                                  const Int8Ending& ending) const {
  const Index height = window[1].count, down = ceil_div(height, 2), across = ceil_div(window[2].count, 2);
  const Index lines = ceil_div(down, ceil_div(down, ceil_div(kBandTiles, across))), bands = ceil_div(down, lines);
  const Index slabs = ceil_div(outputs_, kColumns);
  const uint8_t flip = type == Type::kInt8 ? 128 : 0;
  share_out(x.shape[0] * bands * slabs, 1.0 * down * across * inputs_ * outputs_, [&](Claims& claims) {
    Band band(*this, window, lines);
    for (Index held = -1; const Range next = claims.take();) {
      const Index index = next.first / slabs, top = index % bands * lines * 2;
      if (std::exchange(held, index) != index)
        band.read(x, flip, zero + flip, index / bands, top, std::min(2 * lines, height - top));
      band.multiply_and_finish(next.first % slabs * kColumns, ending);
    }
  });
}

}  // namespace graphrt
