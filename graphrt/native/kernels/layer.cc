#include "kernels/layer.h"

#include "base/threads.h"
#include "kernels/copy.h"
#include "kernels/gradients.h"
#include "kernels/matmul.h"
#include "kernels/outer.h"
#include "kernels/panels.h"
#include "kernels/rounding.h"

namespace graphrt {
namespace {

Image dense_image(Values x, const Dims& shape) {
  return Image({reinterpret_cast<char*>(const_cast<float*>(x.data)), shape, dense_strides(shape, channels_last(5)),
                x.is_rounded ? 2 : 4});
}

// Channels `first` onwards of a dense image, as one line of `pixels`.
Patches as_rows(Image x, Index pixels, Index first, Index channels) {
  x.data += first, x.batch = 1, x.channels = channels;
  return {x, {Axis{}, Axis{}, Axis{.size = pixels, .count = pixels}}, true};
}

// Weights are read in the order in which they lie, since they come from far away.
Packed in_panels(const Matrix& b, const float* factors, Format format) {
  constexpr Index kRows = 8;
  Packed panels(b.rows, b.columns, format);
  if (b.column_stride != 1 || format != Format::kFloat32) return pack(b, factors, panels), std::move(panels);
  parallel_ranges(ceil_div(b.rows, kRows), 0.5 * kRows * b.columns, [&](Index first, Index last) {
    for (Index row = first * kRows; row < last * kRows; row += kRows) {
      const Matrix band{b.data + row * b.row_stride, std::min(kRows, b.rows - row), b.columns, b.row_stride, 1};
      for (Index column = 0; column < b.columns; column += kPanel) pack_panel(band, factors, panels, row, column);
    }
  });
  return panels;
}

// `w` times a factor for each of the target's channels.
Held scaled(const Tensor& w, const float* factors) {
  if (!factors) return Held(w);
  Held result(w.shape, row_major(6));
  const Step step = *find_step("mul", 0, 0);
  const Tensor column{reinterpret_cast<char*>(const_cast<float*>(factors)),
                      {w.shape[0], w.shape[1], 1, 1, 1, 1},
                      {w.shape[1], 1, 0, 0, 0, 0}};
  run_chain(w, Type::kFloat32, {&step, 1}, &column, result, row_major(6));
  return result;
}

// [taps, channels]
Held depthwise_weights(const Tensor& w, const float* factors) {
  Held result(w.shape, with_innermost(row_major(6), 0));
  copy(w, result);
  for (Index start = 0; factors && start < w.size(); start += w.shape[0]) {
    float* row = result.floats() + start;
    for_vectors(w.shape[0],
                [&](Index i, Index lanes) { store(row + i, load(row + i, lanes) * load(factors + i, lanes), lanes); });
  }
  return result;
}

}  // namespace

Image Layer::source(Values values) const {
  return dense_image(values, {batch, w.shape[0] * w.shape[2], window[0].size, window[1].size, window[2].size});
}

Image Layer::target(Values values) const {
  return dense_image(values, {batch, w.shape[0] * w.shape[1], window[0].count, window[1].count, window[2].count});
}

void Layer::convolve(Values x, const float* factors, const float* bias, const Epilogue& epilogue, float* y) const {
  if (is_depthwise()) {
    return convolve_depthwise(source(x), window, {depthwise_weights(w, factors).floats(), w.shape[0], bias, epilogue},
                              y);
  }
  if (is_pointwise(window) && w.shape[0] == 1) {
    const Index words = source(x).words();
    const Matrix a{x.data, Line::count(window, batch) * window[2].count, words, words, 1};
    if (packed) return matmul(a, Filter(w.shape, packed, format).group(0), bias, epilogue, y);
    return matmul(a, in_panels({w.floats(), w.shape[2], w.shape[1], w.strides[2], w.strides[1]}, factors, format), bias,
                  epilogue, y);
  }
  const Filter filter = packed ? Filter(w.shape, packed, format) : Filter(w, factors, format);
  const Image image = source(x);
  if (inner && WinogradFilter::pays(filter, window, batch, true)) {
    return WinogradFilter(filter, window).convolve({&image, 1}, window, bias, epilogue, y);
  }
  graphrt::convolve({&image, 1}, window, filter, bias, epilogue, y);
}

// Without strides, it is a convolution with the taps in reverse.
void Layer::convolve_transposed(Values y, const float* factors, const float* bias, const Epilogue& epilogue,
                                float* x) const {
  const Held weights = scaled(w, factors);
  Layer reverse{batch, window, sorted(weights, {0, 2, 1, 3, 4, 5}), inner, format};
  for (Axis& axis : reverse.window) std::swap(axis.size, axis.count);
  if (window[0].stride * window[1].stride * window[2].stride == 1) {
    for (int i = 0; i < 3; i++) {
      reverse.window[i].before = window[i].reach() - window[i].before;
      reverse.w = reverse.w.slice(3 + i, window[i].kernel - 1, window[i].kernel, -1);
    }
    reverse.convolve(y, nullptr, bias, epilogue, x);
  } else if (is_depthwise()) {
    spread_depthwise(target(y), window, depthwise_weights(weights, nullptr).floats(), bias, epilogue, x);
  } else {
    const bool in_pairs = rounds(format) && w.shape[1] % 2 == 0;
    const Image given = target(y);
    const Held halves = in_pairs && !y.is_rounded ? rounded_image({&given, 1}, reverse.window) : Held();
    TransposedFilter(reverse.w, nullptr, reverse.window, in_pairs ? format : Format::kFloat32)
        .convolve(halves.data ? Image(halves) : given, reverse.window, bias, epilogue, x);
  }
}

void Layer::weight_gradients(Values x, Values y, const float* factors, float* for_weights, float* for_factors) const {
  const Index groups = w.shape[0], outputs = w.shape[1], inputs = w.shape[2], area = taps(), length = inputs * area;
  // Tap t of input i is sums[t * pitch + i].
  auto finish = [&](Index output, const float* sums, Index pitch) {
    thread_local Scratch<float> room;
    if (area > 1) {
      float* ordered = room.reserve(length);
      transpose(sums, pitch, ordered, area, inputs, area);
      sums = ordered;
    }
    const float factor = factors ? factors[output] : 1, *own = w.floats() + output * length;
    Vec total{};
    for_vectors(length, [&](Index i, Index lanes) ALWAYS {
      if (for_factors) total += load(sums + i, lanes) * load(own + i, lanes);
      if (for_weights) store(for_weights + output * length + i, load(sums + i, lanes) * factor, lanes);
    });
    if (for_factors) for_factors[output] = sum_lanes(total);
  };
  if (is_depthwise()) {
    const Buffer sums(area * groups);
    depthwise_gradient(source(x), window, y.data, sums.data());
    for (Index channel = 0; channel < groups; channel++) finish(channel, sums.data() + channel, groups);
    return;
  }
  const bool may_transform = inner && groups == 1 && format != Format::kTiles;
  if (may_transform && winograd_gradient(source(x), window, target(y), finish)) return;
  const Index pixels = Line::count(window, batch) * window[2].count;
  parallel_outer(groups, 1.0 * pixels * w.size(), [&](Index group) {
    Patches patches = as_rows(source(x), pixels, group * inputs, inputs);
    if (!is_pointwise(window)) patches.x.batch = batch, patches.window = window, patches.is_matrix = false;
    outer_sums(as_rows(target(y), pixels, group * outputs, outputs), patches, format,
               [&](Index row, const float* sums) { finish(group * outputs + row, sums, inputs); });
  });
}

}  // namespace graphrt
