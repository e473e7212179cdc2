// Convolutions. Their operands and results have the shape [batch, channels, *space], with the channels innermost.
#include <nanobind/stl/vector.h>

#include "kernels/conv.h"
#include "kernels/matmul.h"
#include "python/chain.h"
#include "python/geometry.h"
#include "python/module.h"
#include "python/weights.h"

namespace graphrt {
namespace {

// What a convolution and its transpose both keep.
struct Layer {
  Layer(const Geometry& geometry, nb::handle bias, const Chain& chain)
      : geometry(geometry), bias(bias, geometry.outputs()), chain(chain) {}

  // `compute(x, epilogue, y)` gets the input with its channels innermost.
  template <class Compute>
  nb::object run(const Tensor& x, const Window& placed, const nb::args& operands, Compute compute) const {
    const Dims shape = geometry.result_shape(x.shape[0], placed);
    const Order order = channels_last(x.rank());
    return chain.after(shape, order, operands, geometry.work(shape),
                       [&](const Epilogue& epilogue, float* y) { compute(with_unit_stride(x, order), epilogue, y); });
  }

  Geometry geometry;
  Bias bias;
  Chain chain;
};

class Conv {
 public:
  // An `inner` layer may use Winograd's form.
  Conv(const Geometry& geometry, nb::handle weights, nb::handle factors, nb::handle bias, const Chain& chain,
       bool inner, Format format)
      : layer_(geometry, bias, chain), inner_(inner) {
    const Tensor w = geometry.checked(floats(weights));
    const float* scales = checked_vector(factors, geometry.outputs());
    if (w.shape[0] > 1 && w.shape[1] == 1 && w.shape[2] == 1) {
      pack_depthwise(w, scales);
    } else {
      filter_.emplace(w, scales, format);
    }
  }

  nb::object run(nb::handle array, const nb::args& operands) {
    const auto x = floats(array);
    const auto window = x ? layer_.geometry.place(x->shape) : std::nullopt;
    if (!window) return declined();
    const bool winograd = inner_ && filter_ && WinogradFilter::pays(*filter_, *window, x->shape[0]);
    if (winograd && !winograd_) winograd_.emplace(*filter_);  // Python's lock is still held.
    return layer_.run(*x, *window, operands, [&](const Tensor& image, const Epilogue& epilogue, float* y) {
      const float* bias = layer_.bias.data();
      if (winograd) return winograd_->convolve(Image(image), *window, bias, epilogue, y);
      if (!filter_) return convolve_depthwise(Image(image), *window, depthwise_.floats(), bias, epilogue, y);
      if (const auto rows = as_pointwise(image, *window)) return matmul(*rows, filter_->group(0), bias, epilogue, y);
      convolve(Image(image), *window, *filter_, bias, epilogue, y);
    });
  }

 private:
  void pack_depthwise(const Tensor& w, const float* scales) {
    depthwise_ = Held(w.shape, with_innermost(row_major(6), 0));
    copy(w, depthwise_);
    for (Index i = 0; scales && i < w.size(); i++) depthwise_.floats()[i] *= scales[i % w.shape[0]];
  }

  // The input as a matrix, if the convolution is a plain product of that.
  std::optional<Matrix> as_pointwise(const Tensor& x, const Window& window) const {
    for (const Axis& axis : window) {
      if (filter_->groups != 1 || axis.kernel != 1 || axis.stride != 1 || axis.before != 0 || axis.count != axis.size) {
        return {};
      }
    }
    const auto rows = reshaped(sorted(x, channels_last(x.rank())), {x.size() / x.shape[1], x.shape[1]});
    return rows ? std::optional(matrix_of(*rows, 0)) : std::nullopt;
  }

  Layer layer_;
  bool inner_;
  std::optional<Filter> filter_;
  std::optional<WinogradFilter> winograd_;
  Held depthwise_;
};

class ConvTranspose {
 public:
  ConvTranspose(const Geometry& geometry, nb::handle w, nb::handle factors, nb::handle bias, const Chain& chain,
                Format format)
      : layer_(geometry, bias, chain),
        filter_(geometry.checked(floats(w)), checked_vector(factors, geometry.outputs()),
                with_few_phases(geometry.window()), format) {}

  // `crops` are the outputs left out at the start of each axis, and `sizes` those that are kept.
  nb::object run(const Ints& crops, const Ints& sizes, nb::handle array, const nb::args& operands) const {
    const Geometry& geometry = layer_.geometry;
    const auto x = floats(array);
    if (!x || !geometry.takes(x->shape)) return declined();
    if (!all_within(crops, geometry.space(), -kLargest) || !all_within(sizes, geometry.space(), 1)) return declined();
    Window window = geometry.window();
    for (int i = 0; i < geometry.space(); i++) {
      Axis& axis = geometry.axis(window, i);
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
  nb::class_<Geometry>(module, "Geometry").def(nb::init<const Ints&, const Ints&, const Ints&, const Ints&, int>());
  nb::class_<Conv>(module, "Conv")
      .def(nb::init<const Geometry&, Array, Array, Array, const Chain&, bool, Format>(), one, any, any, any, one, one,
           one)
      .def("run", &Conv::run);
  nb::class_<ConvTranspose>(module, "ConvTranspose")
      .def(nb::init<const Geometry&, Array, Array, Array, const Chain&, Format>(), one, any, any, any, one, one)
      .def("run", &ConvTranspose::run);
}

}  // namespace graphrt
