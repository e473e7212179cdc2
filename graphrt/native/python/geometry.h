// A convolution's checked attributes, and its window on an input.
#pragma once

#include <vector>

#include "kernels/window.h"
#include "python/arrays.h"

namespace graphrt {

using Ints = std::vector<Index>;

inline bool all_within(const Ints& values, size_t count, Index least) {
  return values.size() == count &&
         std::all_of(values.begin(), values.end(), [&](Index value) { return least <= value && value <= kLargest; });
}

class Geometry {
 public:
  // `weights` is the shape [groups, outputs, inputs, *kernel]. `pads` lists every start, then every end. `padding` is 0
  // to use those, and else 1 or 2 for "same", with the odd element at the end or the start.
  Geometry(const Ints& weights, const Ints& strides, const Ints& dilations, const Ints& pads, int padding)
      : space_(static_cast<int>(strides.size())), pads_(pads), padding_(padding) {
    require(1 <= space_ && space_ <= 3 && all_within(weights, 3 + space_, 1) && all_within(strides, space_, 1) &&
                all_within(dilations, space_, 1) && all_within(pads, 2 * space_, -kLargest),
            "Each of 1 to 3 spatial axes needs a positive stride and dilation, and two pads.");
    weights_ = Dims(weights.data(), weights.data() + weights.size());
    for (int i = 0; i < space_; i++) {
      axis(window_, i) = {1, weights[3 + i], strides[i], dilations[i], 0, 1};
      require(axis(window_, i).reach() <= kLargest, "The window is too large.");
    }
  }

  int space() const { return space_; }
  Index inputs() const { return weights_[0] * weights_[2]; }
  Index outputs() const { return weights_[0] * weights_[1]; }
  const Window& window() const { return window_; }
  Axis& axis(Window& of, int index) const { return of[3 - space_ + index]; }
  bool takes(const Dims& x) const { return x.rank() == space_ + 2 && x[1] == inputs(); }

  // The weights, with dims of size 1 before those of the kernel, to make three.
  Tensor checked(const std::optional<Tensor>& given) const {
    require(given && given->shape == weights_, "The weights have another dtype or shape.");
    Tensor w{given->data, Dims::filled(6, 1), Dims::filled(6, 0), given->itemsize};
    for (int i = 0; i < given->rank(); i++) {
      const int place = i < 3 ? i : i + 3 - space_;
      w.shape[place] = given->shape[i], w.strides[place] = given->strides[i];
    }
    return w;
  }

  std::optional<Window> place(const Dims& x) const {
    if (!takes(x)) return {};
    Window window = window_;
    for (int i = 0; i < space_; i++) {
      Axis& one = axis(window, i);
      one.size = x[2 + i], one.before = pads_[i];
      Index total = pads_[i] + pads_[space_ + i];
      if (padding_) {
        total = std::max<Index>(0, (ceil_div(one.size, one.stride) - 1) * one.stride + one.reach() + 1 - one.size);
        one.before = padding_ == 1 ? total / 2 : total - total / 2;
      }
      if (one.size + total <= one.reach()) return {};
      one.count = (one.size + total - one.reach() - 1) / one.stride + 1;
    }
    return window;
  }

  Dims result_shape(Index batch, Window placed) const {
    Dims shape{batch, outputs()};
    for (int i = 0; i < space_; i++) shape.push(axis(placed, i).count);
    return shape;
  }

  double work(const Dims& result) const { return 1.0 * weights_.product() * result.product() / outputs(); }

 private:
  int space_;
  Dims weights_;
  Ints pads_;
  int padding_;
  Window window_;
};

}  // namespace graphrt
