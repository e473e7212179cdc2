// A convolution is a product whose rows are windows. They are not copied: the product gets a pointer to each run of
// elements, and for padding a pointer to zeros.
#include "kernels/conv.h"

#include <numeric>
#include <utility>

#include "base/threads.h"
#include "kernels/copy.h"
#include "kernels/matmul.h"
#include "kernels/panels.h"
#include "kernels/rounding.h"
#include "kernels/tiling.h"

namespace graphrt {
namespace {

// The windows of one convolution, as Rows.
class Windows {
 public:
  Windows(Images x, const Window& window, const Filter& filter)
      : x_(x), window_(window), channels_(x[0].words() / filter.groups), is_rounded_(x[0].is_rounded) {
    // A run of a few channels would be too short, so it takes in its neighbours along the last axis.
    const bool adjacent = x.size() == 1 && window[2].dilation == 1 && x[0].strides[2] == channels_;
    taps_in_run_ = adjacent && channels_ < 32 && window[2].kernel > 0 ? window[2].kernel : 1;
    runs_ = window[0].kernel * window[1].kernel * (window[2].kernel / taps_in_run_) * x.size();
  }

  // `count` outputs from `first` on, counting over the batch and all axes.
  Rows rows(Index group, Index first, Index count) const {
    thread_local Scratch<const float*> pointers;
    thread_local Scratch<float> edges;
    const Index length = taps_in_run_ * channels_, width = window_[2].count;
    const float** starts = pointers.reserve(runs_ * count);
    Edges room{edges.reserve(length * (1 + (taps_in_run_ > 1 ? runs_ * count : 0))), length};
    for (Index done = 0; done < count;) {
      const Index at = (first + done) % width, some = std::min(count - done, width - at);
      point_at_line(Line(window_, (first + done) / width), group, at, some, starts + done, count, room);
      done += some;
    }
    return {starts, count, runs_, length, is_rounded_};
  }

 private:
  // Runs that are all padding, or partly.
  struct Edges {
    const float* zeros() {
      if (!std::exchange(cleared, true)) std::fill_n(start, length, 0.f);
      return start;
    }
    float* fresh() { return std::fill_n(start + ++used * length, length, 0.f) - length; }

    float* start;
    Index length, used = 0;
    bool cleared = false;
  };

  void point_at_line(Line line, Index group, Index first, Index count, const float** starts, Index pitch,
                     Edges& edges) const {
    const auto& [depth, height, width] = window_;
    for (Index tap_z = 0; tap_z < depth.kernel; tap_z++) {
      for (Index tap_y = 0; tap_y < height.kernel; tap_y++) {
        const Index z = depth.start(line.z) + tap_z * depth.dilation,
                    y = height.start(line.y) + tap_y * height.dilation;
        const bool inside = depth.holds(z) && height.holds(y);
        for (Index tap = 0; tap < width.kernel; tap += taps_in_run_) {
          for (const Image& x : x_) {
            if (inside) {
              const float* row = x.at(line.sample, z, y, 0) + group * channels_;
              point_at_row(row, x.strides[2], width.start(first) + tap * width.dilation, count, starts, edges);
            } else {
              std::fill_n(starts, count, edges.zeros());
            }
            starts += pitch;
          }
        }
      }
    }
  }

  void point_at_row(const float* row, Index step, Index place, Index count, const float** starts, Edges& edges) const {
    const Index size = window_[2].size, stride = window_[2].stride, taps = taps_in_run_;
    if (place >= 0 && place + (count - 1) * stride + taps <= size) {
      for (Index i = 0; i < count; i++) starts[i] = row + (place + i * stride) * step;
      return;
    }
    for (Index i = 0; i < count; i++, place += stride) {
      const Index begin = std::max<Index>(place, 0), end = std::min(place + taps, size);
      if (end - begin == taps) {
        starts[i] = row + place * step;
      } else if (end <= begin) {
        starts[i] = edges.zeros();
      } else {
        float* run = edges.fresh();
        std::copy(row + begin * step, row + end * step, run + (begin - place) * step);
        starts[i] = run;
      }
    }
  }

  Images x_;
  Window window_;
  Index channels_, taps_in_run_, runs_;
  bool is_rounded_;
};

// The taps t of a transposed convolution for which t * dilation leaves `phase` over a multiple of the stride.
struct PhaseTaps {
  PhaseTaps(const Axis& axis, Index phase) : step(axis.stride / std::gcd(axis.stride, axis.dilation)) {
    for (Index tap = 0; tap < axis.kernel; tap++) {
      if (tap * axis.dilation % axis.stride == phase) last = tap, count++;
    }
  }

  Index step, last = 0, count = 0;
};

std::array<Index, 3> split_phase(const Window& window, Index phase) {
  return {phase / window[2].stride / window[1].stride, phase / window[2].stride % window[1].stride,
          phase % window[2].stride};
}

// A phase as a plain convolution, whose outputs are every stride-th of the whole from `origin` on.
struct Phase {
  Phase(const Window& whole, Index index) {
    for (int i = 0; i < 3; i++) {
      const Axis& axis = whole[i];
      const Index phase = split_phase(whole, index)[i];
      const PhaseTaps taps(axis, phase);
      origin[i] = ((phase - axis.before) % axis.stride + axis.stride) % axis.stride;
      const Index before = (taps.last * axis.dilation - origin[i] - axis.before) / axis.stride;
      const Index count = ceil_div(std::max<Index>(axis.count - origin[i], 0), axis.stride);
      window[i] = {axis.size, taps.count, 1, taps.step * axis.dilation / axis.stride, before, count};
    }
  }

  Window window;
  Index origin[3];
};

// Weights whose taps are neighbours in memory, perhaps in reverse.
struct Taps {
  const float* data;
  Index output_stride, input_stride, count;
  bool reversed;
};

// A whole panel of them, for an even number of inputs. A few inputs at a time are turned, and stay in the first cache.
void pack_taps(const Taps& w, const float* factors, const Panels& panels, Index column) {
  thread_local Scratch<float> room;
  const Index inputs = panels.depth / w.count, last = w.reversed ? w.count - 1 : 0;
  const Index at_once = std::max<Index>(64 / w.count, 1) * 2;
  float* const turned = room.reserve(at_once * w.count * kPanel);
  const Panels panel{panels.at(0, column), panels.depth, kPanel, panels.format};
  for (Index input = 0; input < inputs; input += at_once) {
    const Index some = std::min(at_once, inputs - input), together = w.input_stride == w.count ? some : 1;
    for (Index i = 0; i < some; i += together) {
      const float* next = w.data + (input + i + at_once) * w.input_stride - last;
      together > 1 ? prefetch_rows(next, w.output_stride * 4, kPanel, at_once * w.count * 4)
                   : prefetch_rows(next, 0, 1, w.count * kPanel * 4);
      transpose(w.data + (input + i) * w.input_stride - last, w.output_stride, turned + i * w.count * kPanel, kPanel,
                together * w.count, kPanel);
    }
    for (Index tap = 0; tap < w.count; tap++) {
      pack_panel({turned + std::abs(last - tap) * kPanel, some, kPanel, w.count * kPanel, 1}, factors, panel,
                 tap * inputs + input, 0);
    }
  }
}

// Whether the product meets an input so often that it should not round it each time.
bool is_read_again(const Window& window, const Filter& filter) {
  double times = ceil_div(filter.outputs, kBlockColumns);
  for (const Axis& axis : window) times *= 1.0 * axis.kernel / axis.stride;
  return times >= 1.5;
}

}  // namespace

Filter::Filter(const Dims& shape, const float* packed, Format format)
    : groups(shape[0]),
      outputs(shape[1]),
      inputs(rounds(format) && groups == 1 && shape[3] * shape[4] * shape[5] > 1 ? round_up(shape[2], 2) : shape[2]),
      depth(inputs * shape[3] * shape[4] * shape[5]),
      is_padded(inputs != shape[2]),
      format(format),
      data(const_cast<float*>(packed)) {}

Filter::Filter(const Tensor& w, const float* factors, Format format) : Filter(w.shape, nullptr, format) {
  data = (buffer = Buffer(size())).data();
  const Tensor taps{w.data, Dims(w.shape.begin() + 3, w.shape.end()), Dims(w.strides.begin() + 3, w.strides.end())};
  const Index panels = ceil_div(outputs, kPanel);
  const auto line =
      taps.size() > 3 && (format == Format::kFloat32 || rounds(format)) ? reshaped(taps, {taps.size()}) : std::nullopt;
  parallel_for(groups * panels, 2.0 * w.size(), [&](Index task) {
    const Index index = task / panels, column = task % panels * kPanel;
    const float* own_factors = factors ? factors + index * outputs : nullptr;
    if (line && std::abs(line->strides[0]) == 1 && column + kPanel <= outputs && !is_padded && inputs % 2 == 0) {
      const Taps some{w.floats() + index * w.strides[0] + column * w.strides[1], w.strides[1], w.strides[2],
                      taps.size(), line->strides[0] < 0};
      return pack_taps(some, own_factors ? own_factors + column : nullptr, group(index), column);
    }
    for (Index tap = 0; tap < taps.size(); tap++) {
      const Matrix b{w.floats() + index * w.strides[0] + taps.offset(tap, 3), w.shape[2], outputs, w.strides[2],
                     w.strides[1]};
      pack_panel(b, own_factors, group(index), tap * inputs, column);
    }
  });
}

void convolve(Images x, const Window& window, const Filter& filter, const float* bias, const Epilogue& epilogue,
              float* y) {
  if (rounds(filter.format) && !x[0].is_rounded && filter.inputs % 2 == 0 &&
      (filter.is_padded || is_read_again(window, filter))) {
    const Held halves = rounded_image(x, window);
    const Image image(halves);
    return convolve({&image, 1}, window, filter, bias, epilogue, y);
  }
  const Windows windows(x, window, filter);
  const Index pixels = Line::count(window, x[0].batch) * window[2].count;
  const Tiling tiling(pixels, filter.depth, filter.outputs, filter.groups, filter.format);
  tiling.each_part([&](Index group, Tiling::Part part) {
    const FlushSubnormals flush;
    const auto [row, rows, first, last] = part;
    const Index column = group * filter.outputs;
    multiply_part(windows.rows(group, row, rows), filter.group(group).for_rows(pixels), first, last,
                  bias ? bias + column : nullptr, epilogue, y, filter.groups * filter.outputs, row, column);
  });
}

TransposedFilter::TransposedFilter(const Tensor& w, const float* factors, const Window& window, Format format) {
  for (Index phase = 0; phase < window[0].stride * window[1].stride * window[2].stride; phase++) {
    Tensor chosen = w;
    for (int i = 0; i < 3; i++) {
      const PhaseTaps taps(window[i], split_phase(window, phase)[i]);
      chosen = chosen.slice(3 + i, taps.last, taps.count, -taps.step);
    }
    phases_.emplace_back(chosen, factors, format);
  }
}

// A task is a stretch of one line, in each phase in turn, since they read the same input and fill the same rows.
// The phases along the line interleave, so the epilogue comes after the last of them.
void TransposedFilter::convolve(const Image& x, const Window& window, const float* bias, const Epilogue& epilogue,
                                float* y) const {
  std::vector<Phase> phases;
  Window most = window;
  Index depth = 0;
  for (Axis& axis : most) axis.count = ceil_div(axis.count, axis.stride);
  for (const Filter& filter : phases_)
    phases.emplace_back(window, phases.size()), depth = std::max(depth, filter.depth);
  const Index groups = phases_[0].groups, outputs = phases_[0].outputs, channels = groups * outputs;
  const Index lines = Line::count(most, x.batch), along = window[2].stride;
  const Tiling tiling(most[2].count, depth * groups * std::ssize(phases), outputs, lines, phases_[0].format);
  const auto convolve_part = [&](Index index, Tiling::Part part) {
    const FlushSubnormals flush;
    const Line line(most, index);
    for (Index i = 0; i < std::ssize(phases); i++) {
      const auto& [own, origin] = phases[i];
      if (line.z >= own[0].count || line.y >= own[1].count) continue;
      const Index z = origin[0] + line.z * window[0].stride, height = origin[1] + line.y * window[1].stride;
      const Index start = ((line.sample * window[0].count + z) * window[1].count + height) * window[2].count;
      const Index first = ((line.sample * own[0].count + line.z) * own[1].count + line.y) * own[2].count + part.row;
      const Index rows = std::min(part.rows, own[2].count - part.row), place = part.row * along;
      const Windows windows({&x, 1}, own, phases_[i]);
      for (Index group = 0, column = 0; group < groups; group++, column += outputs) {
        if (rows > 0) {
          const Sums c{y + (start + place + origin[2]) * channels + column, along * channels,
                       bias ? bias + column : nullptr};
          multiply(windows.rows(group, first, rows), phases_[i].group(group), part.first, part.last, c);
        }
        if ((i + 1) % along) continue;
        epilogue.apply(y, channels, start + place, std::min(part.rows * along, window[2].count - place),
                       column + part.first, part.last - part.first);
      }
    }
  };
  tiling.each_part(convolve_part, false);
}

}  // namespace graphrt
