// Convolutions. Their operands and results have the shape [batch, channels, *space], with the channels innermost.
#include <nanobind/stl/vector.h>

#include <memory>

#include "kernels/conv.h"
#include "kernels/matmul.h"
#include "python/chain.h"
#include "python/module.h"
#include "python/weights.h"

namespace graphrt {
namespace {

using Ints = std::vector<Index>;

enum class Padding { kExplicit, kSameUpper, kSameLower };

bool all_within(const Ints& values, size_t count, Index least) {
  return values.size() == count &&
         std::all_of(values.begin(), values.end(), [&](Index value) { return least <= value && value <= kLargest; });
}

// What a convolution and its transpose both keep.
struct Layer {
  // `array` is [groups, outputs, inputs, *kernel].
  Layer(nb::handle array, nb::handle bias_array, const Ints& strides, const Ints& dilations, const Chain& chain)
      : w(checked_weights(array)),
        space(static_cast<int>(strides.size())),
        inputs(w.shape[0] * w.shape[2]),
        outputs(w.shape[0] * w.shape[1]),
        bias(bias_array, outputs),
        chain(chain) {
    require(space == floats(array)->rank() - 3 && all_within(strides, space, 1) && all_within(dilations, space, 1),
            "There must be a positive stride and dilation for each spatial axis.");
    for (int i = 0; i < space; i++) {
      axis(window, i) = {1, w.shape[6 - space + i], strides[i], dilations[i], 0, 1};
      require(axis(window, i).reach() <= kLargest, "The window is too large.");
    }
  }

  // With dims of size 1 before those of the kernel, to make three.
  static Tensor checked_weights(nb::handle array) {
    const auto given = floats(array);
    require(given && given->rank() >= 4 && given->rank() <= 6, "The weights must be float32, in 1 to 3 spatial dims.");
    Tensor w{given->data, Dims::filled(6, 1), Dims::filled(6, 0)};
    for (int i = 0; i < given->rank(); i++) {
      const int place = i < 3 ? i : i + 6 - given->rank();
      w.shape[place] = given->shape[i], w.strides[place] = given->strides[i];
    }
    return w;
  }

  Axis& axis(Window& of, int index) const { return of[3 - space + index]; }

  std::optional<Tensor> input(nb::handle array) const {
    const auto x = floats(array);
    return x && x->rank() == space + 2 && x->shape[1] == inputs ? x : std::nullopt;
  }

  // `compute(x, epilogue, y)` gets the input with its channels innermost.
  template <class Compute>
  nb::object run(const Tensor& x, Window placed, const nb::args& operands, Compute compute) const {
    Dims shape{x.shape[0], outputs};
    for (int i = 0; i < space; i++) shape.push(axis(placed, i).count);
    const Order order = channels_last(x.rank());
    const double work = 1.0 * w.size() * shape.product() / outputs;
    return chain.after(shape, order, operands, work,
                       [&](const Epilogue& epilogue, float* y) { compute(with_unit_stride(x, order), epilogue, y); });
  }

  Tensor w;  // Its data may be read only while the layer is being made.
  int space;
  Index inputs, outputs;
  Bias bias;
  Chain chain;
  Window window;
};

class Conv {
 public:
  // `pads` lists every start, then every end. An `inner` layer may use Winograd's form.
  Conv(nb::handle w, nb::handle factors, nb::handle bias, const Ints& strides, const Ints& dilations, const Ints& pads,
       int padding, bool inner, const Chain& chain)
      : layer_(w, bias, strides, dilations, chain), pads_(pads), padding_(Padding{padding}), inner_(inner) {
    require(all_within(pads, 2 * layer_.space, -kLargest), "There must be two pads for each spatial axis.");
    const float* scales = checked_vector(factors, layer_.outputs);
    if (layer_.w.shape[0] > 1 && layer_.w.shape[1] == 1 && layer_.w.shape[2] == 1) {
      pack_depthwise(scales);
    } else {
      filter_.emplace(layer_.w, scales);
    }
  }

  nb::object run(nb::handle array, const nb::args& operands) {
    const auto x = layer_.input(array);
    Window window = layer_.window;
    if (!x || !place(x->shape, window)) return declined();
    const bool winograd = inner_ && filter_ && WinogradFilter::pays(*filter_, window, x->shape[0]);
    if (winograd && !winograd_) winograd_.emplace(*filter_);  // Python's lock is still held.
    return layer_.run(*x, window, operands, [&](const Tensor& image, const Epilogue& epilogue, float* y) {
      const float* bias = layer_.bias.data();
      if (winograd) return winograd_->convolve(Image(image), window, bias, epilogue, y);
      if (!filter_) return convolve_depthwise(Image(image), window, depthwise_.floats(), bias, epilogue, y);
      if (const auto rows = as_pointwise(image, window)) return matmul(*rows, filter_->group(0), bias, epilogue, y);
      convolve(Image(image), window, *filter_, bias, epilogue, y);
    });
  }

 private:
  void pack_depthwise(const float* scales) {
    depthwise_ = Held(layer_.w.shape, with_innermost(row_major(6), 0));
    copy(layer_.w, depthwise_);
    for (Index i = 0; scales && i < depthwise_.size(); i++) depthwise_.floats()[i] *= scales[i % layer_.outputs];
  }

  bool place(const Dims& shape, Window& window) const {
    for (int i = 0; i < layer_.space; i++) {
      Axis& axis = layer_.axis(window, i);
      axis.size = shape[2 + i], axis.before = pads_[i];
      Index total = pads_[i] + pads_[layer_.space + i];
      if (padding_ != Padding::kExplicit) {
        total = std::max<Index>(0, (ceil_div(axis.size, axis.stride) - 1) * axis.stride + axis.reach() + 1 - axis.size);
        axis.before = padding_ == Padding::kSameUpper ? total / 2 : total - total / 2;
      }
      if (axis.size + total <= axis.reach()) return false;
      axis.count = (axis.size + total - axis.reach() - 1) / axis.stride + 1;
    }
    return true;
  }

  // The input as a matrix, if the convolution is a plain product of that.
  std::optional<Matrix> as_pointwise(const Tensor& x, const Window& window) const {
    for (const Axis& axis : window) {
      if (filter_->groups != 1 || axis.kernel != 1 || axis.stride != 1 || axis.before != 0 || axis.count != axis.size) {
        return {};
      }
    }
    const auto rows = reshaped(sorted(x, channels_last(x.rank())), {x.size() / layer_.inputs, layer_.inputs});
    return rows ? std::optional(matrix_of(*rows, 0)) : std::nullopt;
  }

  Layer layer_;
  Ints pads_;
  Padding padding_;
  bool inner_;
  std::optional<Filter> filter_;
  std::optional<WinogradFilter> winograd_;
  Held depthwise_;
};

class ConvTranspose {
 public:
  ConvTranspose(nb::handle w, nb::handle factors, nb::handle bias, const Ints& strides, const Ints& dilations,
                const Chain& chain)
      : layer_(w, bias, strides, dilations, chain),
        filter_(layer_.w, checked_vector(factors, layer_.outputs), with_few_phases(layer_.window)) {}

  // `crops` are the outputs left out at the start of each axis, and `sizes` those that are kept.
  nb::object run(const Ints& crops, const Ints& sizes, nb::handle array, const nb::args& operands) const {
    const auto x = layer_.input(array);
    if (!x || !all_within(crops, layer_.space, -kLargest) || !all_within(sizes, layer_.space, 1)) return declined();
    Window window = layer_.window;
    for (int i = 0; i < layer_.space; i++) {
      Axis& axis = layer_.axis(window, i);
      axis.size = x->shape[2 + i], axis.before = crops[i], axis.count = sizes[i];
    }
    return layer_.run(*x, window, operands, [&](const Tensor& image, const Epilogue& epilogue, float* y) {
      filter_.convolve(Image(image), window, layer_.bias.data(), epilogue, y);
    });
  }

 private:
  static const Window& with_few_phases(const Window& window) {
    require(1.0 * window[0].stride * window[1].stride * window[2].stride <= 4096, "The strides are too large.");
    return window;
  }

  Layer layer_;
  TransposedFilter filter_;
};

}  // namespace

void define_convolutions(nb::module_& module) {
  using Array = nb::handle;
  const auto any = nb::arg().none();
  const auto one = nb::arg();
  nb::class_<Conv>(module, "Conv")
      .def(nb::init<Array, Array, Array, const Ints&, const Ints&, const Ints&, int, bool, const Chain&>(), any, any,
           any, one, one, one, one, one, one)
      .def("run", &Conv::run);
  nb::class_<ConvTranspose>(module, "ConvTranspose")
      .def(nb::init<Array, Array, Array, const Ints&, const Ints&, const Chain&>(), any, any, any, one, one, one)
      .def("run", &ConvTranspose::run);
}

}  // namespace graphrt
