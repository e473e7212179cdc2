#include "kernels/separable.h"

#include <utility>

#include "base/threads.h"
#include "kernels/codes.h"
#include "kernels/matmul.h"

namespace graphrt {
namespace {

constexpr Index kCachedFloats = 8 << 10;  // A thread's share of a tensor that stays in its first cache anyway.

// The input rows that two neighbouring bands both make.
Index overlap(const Axis& height) { return std::max<Index>(height.reach() + 1 - height.stride, 0); }

// Whether the pixels of one window lie in so few sets of the cache that they push each other out.
bool crowds(const Window& window, Index channels) {
  return Separable::pitch_for(channels) != channels && window[1].kernel * window[2].kernel >= 25 && channels >= 128;
}

// The rows of the depthwise layer's input.
class Ring {
 public:
  explicit Ring(const Separable& layers)
      : layers_(layers),
        is_rounded_(!layers.before && layers.type == Type::kBFloat16),
        is_used_(layers.before || layers.first_steps || (!is_rounded_ && crowds(layers.window, layers.channels))),
        step_(is_used_ ? Separable::pitch_for(layers.channels) : layers.x.strides[3] >> is_rounded_),
        width_(layers.window[2].size),
        slots_(std::min(layers.window[1].reach() + 1, layers.window[1].size)) {
    if (!is_used_) return;
    thread_local Scratch<float> rows;
    thread_local Scratch<Index> held;
    rows_ = rows.reserve(slots_ * width_ * step_);
    std::fill_n(held_ = held.reserve(slots_), slots_, -1);
  }

  Index step() const { return step_; }
  bool is_rounded() const { return is_rounded_; }

  const float* row(Index sample, Index y) {
    const Tensor& x = layers_.x;
    const char* given = x.data + (sample * x.strides[0] + y * x.strides[2]) * x.itemsize;
    if (!is_used_) return reinterpret_cast<const float*>(given);
    const Index index = sample * x.shape[2] + y, slot = y % slots_;
    float* const own = rows_ + slot * width_ * step_;
    if (std::exchange(held_[slot], index) == index) return own;
    const Index block = std::clamp<Index>(4096 / layers_.channels / kTileRows, 8, 32) * kTileRows;
    for (Index done = 0; done < width_; done += block) {
      make(given + done * x.strides[3] * x.itemsize, std::min(block, width_ - done), own + done * step_);
    }
    return own;
  }

 private:
  void make(const char* from, Index pixels, float* to) const {
    const Index stride = layers_.x.strides[3], channels = layers_.channels;
    if (const Pointwise* product = layers_.before) {
      const Sums c{to, step_, product->bias, false, product->epilogue.finish_at(0, 0)};
      const bool halves = layers_.type == Type::kBFloat16;
      const EvenRows rows(reinterpret_cast<const float*>(from), stride >> halves, pixels,
                          product->weights.depth >> halves, halves);
      multiply(rows, product->weights, 0, channels, c);
      return product->epilogue.apply_at(to, step_, 0, pixels, 0, channels, c.finish.steps());
    }
    read_as_floats({from, stride, 1}, layers_.type, to, step_, pixels, channels);
    if (layers_.first_steps) layers_.first_steps->apply_at(to, step_, 0, pixels, 0, channels);
  }

  const Separable& layers_;
  bool is_rounded_, is_used_;
  Index step_, width_, slots_;
  float* rows_ = nullptr;
  Index* held_ = nullptr;  // Which row each slot has, counted over the batch.
};

// The pixels that are passed on at a time.
Index block_rows(const Separable& layers) {
  return !layers.after ? 1 : (layers.after->weights.is_cached() ? 8 : 16) * kTileRows;
}

// Where the depthwise layer's outputs go: straight into the result, or to a block that is passed on when it is full.
class Outlet {
 public:
  Outlet(const Separable& layers, char* y)
      : layers_(layers), epilogue_(layers.depthwise.epilogue), full_(block_rows(layers)), y_(y) {
    thread_local Scratch<float> room;
    if (layers.after || layers.result != Type::kFloat32) block_ = room.reserve((full_ + stretch()) * layers.channels);
    const bool takes_pairs = layers.after && rounds(layers.after->weights.format) && layers.channels % 2 == 0;
    if (takes_pairs && Epilogue::is_all_finish(epilogue_.steps, false)) {
      epilogue_.rounded = reinterpret_cast<uint16_t*>(block_), epilogue_.rounded_stride = layers.channels;
    }
  }

  Index stretch() const { return std::min<Index>(DepthwiseLine::stretch(layers_.channels), 48); }

  void start_at(Index pixel) { pixel_ = pixel; }

  void add(const DepthwiseLine& line, Index first, Index last) {
    const Index channels = layers_.channels;
    float* to = block_ ? block_ + held_ * channels : reinterpret_cast<float*>(y_) + pixel_ * channels;
    const Index row = layers_.after ? held_ : pixel_ + held_;
    const Finish finish = epilogue_.finish_at(row, 0);
    line.convolve(first, last, finish, to);
    epilogue_.apply_at(to, channels, row, last - first, 0, channels, finish.steps());
    if ((held_ += last - first) >= full_) pass_on();
  }

  void pass_on() {
    const Index channels = layers_.channels;
    if (const Pointwise* next = layers_.after; next && held_) {
      const Index outputs = next->weights.columns, words = epilogue_.rounded ? channels / 2 : channels;
      EvenRows rows(block_, words, held_, words, epilogue_.rounded);
      if (!layers_.before) rows.upcoming = upcoming();
      multiply_part(rows, next->weights.for_rows(layers_.pixels()), 0, outputs, next->bias, next->epilogue,
                    reinterpret_cast<float*>(y_), outputs, pixel_);
    } else if (block_) {
      store_codes(block_, held_ * channels, y_ + pixel_ * channels);
    }
    pixel_ += std::exchange(held_, 0);
  }

 private:
  // The depthwise layer waits for its input, and the product does not. So that fetches it, a line ahead.
  Upcoming upcoming() const {
    const Tensor& x = layers_.x;
    const Axis &height = layers_.window[1], &width = layers_.window[2];
    const Index next = pixel_ + held_, each = height.stride * width.stride * x.strides[3];
    const Line line(layers_.window, next / width.count);
    const Index row = line.sample * x.strides[0] + (height.start(line.y) + height.reach() + 1) * x.strides[2];
    return {reinterpret_cast<uintptr_t>(x.data) + (row + next % width.count * each) * x.itemsize,
            held_ * each * x.itemsize};
  }

  const Separable& layers_;
  Epilogue epilogue_;
  Index pixel_ = 0, held_ = 0, full_;
  char* y_;
  float* block_ = nullptr;
};

void convolve_line(const Separable& layers, const Line line, Ring& ring, Outlet& outlet) {
  thread_local Scratch<InputRow> room;
  const Axis &height = layers.window[1], &width = layers.window[2];
  const Depthwise& filter = layers.depthwise;
  InputRow* rows = room.reserve(height.kernel);
  size_t found = 0;
  for (auto [tap, end] = height.taps_inside(line.y); tap < end; tap++) {
    rows[found++] = {ring.row(line.sample, height.start(line.y) + tap * height.dilation),
                     filter.weights + tap * width.kernel * filter.pitch};
  }
  const DepthwiseLine outputs{{rows, found}, width,       layers.channels,  ring.step(),
                              filter.pitch,  filter.bias, ring.is_rounded()};
  for (Index first = 0; first < width.count; first += outlet.stretch()) {
    outlet.add(outputs, first, std::min(first + outlet.stretch(), width.count));
  }
}

}  // namespace

// A product before it must fill its tiles from one row, and not repeat too many rows at the ends of the bands.
bool Separable::pays(Index batch, const Window& window, Index channels, bool before, bool after, bool codes) {
  const Index threads = thread_count(), lines = Line::count(window, batch);
  const Index rows_each = lines / threads * window[1].stride, repeated = threads > 1 ? overlap(window[1]) : 0;
  if (lines < 2 * threads) return false;
  if (before && (window[2].size < 4 * kTileRows || rows_each < 3 * repeated)) return false;
  if (before || after) return 1.0 * rows_each * window[2].size * channels >= kCachedFloats;
  return (codes || crowds(window, channels)) && rows_each >= repeated;
}

// No block spans two bands, so that no sum depends on which thread took which.
void Separable::convolve(char* y) const {
  const Index lines = Line::count(window, x.shape[0]), width = window[2].count;
  const Index band = std::max<Index>(block_rows(*this) / width, 1);
  share_out(ceil_div(lines, band), 2.0 * pixels() * channels, [&](Claims& bands) {
    const FlushSubnormals flush;
    Ring ring(*this);
    Outlet outlet(*this, y);
    while (const Range taken = bands.take()) {
      outlet.start_at(taken.first * band * width);
      for (Index index = taken.first * band; index < std::min(lines, taken.last * band); index++) {
        convolve_line(*this, Line(window, index), ring, outlet);
      }
      outlet.pass_on();
    }
  });
}

}  // namespace graphrt
