// Products and convolutions of 8-bit integers, and dynamic quantisation.
#include "kernels/int8_winograd.h"
#include "python/chain.h"
#include "python/geometry.h"
#include "python/module.h"
#include "python/weights.h"

namespace graphrt {
namespace {

std::optional<Type> code_type(nb::handle array) {
  if (typed(array, Type::kUint8)) return Type::kUint8;
  return typed(array, Type::kInt8) ? std::optional(Type::kInt8) : std::nullopt;
}

const int32_t* int32_vector(nb::handle array, Index size) {
  if (array.is_none()) return nullptr;
  const auto vector = typed(array, Type::kInt32);
  require(vector && vector->shape == Dims{size} && is_dense(*vector, {0}), "Expected an int32 for each output.");
  return reinterpret_cast<const int32_t*>(vector->data);
}

// A product is a convolution of one tap, along its rows. Without a chain, the result is the sums.
class Int8Layer {
 public:
  Int8Layer(const Geometry& geometry, nb::handle w, nb::handle zeros, nb::handle bias, nb::handle factors,
            nb::handle shifts, const Chain* chain)
      : geometry_(geometry),
        factors_(factors, geometry.outputs()),
        shifts_(shifts, geometry.outputs()),
        chain_(chain ? *chain : Chain({}, 0, 0, static_cast<int>(Type::kInt32))) {
    const auto type = code_type(w);
    const Tensor codes = geometry.checked(type ? items(w) : std::nullopt);
    const int32_t *points = int32_vector(zeros, geometry.outputs()), *sums = int32_vector(bias, geometry.outputs());
    if (geometry.space() == 2 && Int8WinogradFilter::pays(codes, geometry.window(), unit())) {
      winograd_.emplace(codes, *type, points, sums);
    } else {
      filter_.emplace(codes, *type, points, sums, unit());
    }
  }

  nb::object convolve(nb::handle array, nb::handle zero, const nb::args& operands) const {
    const auto x = items(array);
    const auto window = x ? geometry_.place(x->shape) : std::nullopt;
    if (!window) return declined();
    const Order order = channels_last(x->rank());
    return run(array, zero, geometry_.result_shape(x->shape[0], *window), order, *window, operands,
               [&] { return with_unit_stride(*x, order); });
  }

  nb::object multiply(nb::handle array, nb::handle zero, const nb::args& operands) const {
    const auto x = items(array);
    if (!x || !filter_ || x->rank() == 0 || x->shape.from_end(1) != filter_->depth ||
        filter_->inputs * filter_->groups != filter_->depth) {
      return declined();
    }
    Dims shape = x->shape;
    shape.from_end(1) = geometry_.outputs();
    Window window;
    window[2].size = window[2].count = x->size() / filter_->depth;
    return run(array, zero, shape, row_major(x->rank()), window, operands, [&] {
      Held rows = as_rows(*x);
      rows.shape = {1, rows.shape[1], rows.shape[0]}, rows.strides = {0, 1, rows.strides[0]};
      return rows;
    });
  }

 private:
  // `image()` gives the input as [batch, channels, *space].
  template <class Input>
  nb::object run(nb::handle array, nb::handle zero, const Dims& shape, const Order& order, const Window& window,
                 const nb::args& operands, Input image) const {
    const auto type = code_type(array);
    const auto point = type ? typed(zero, *type) : std::nullopt;
    if (!type || !(zero.is_none() || (point && point->size() == 1))) return declined();
    const char code = point ? *point->data : 0;
    const int32_t offset = *type == Type::kInt8 ? static_cast<int8_t>(code) : static_cast<uint8_t>(code);
    return chain_.after_any(shape, order, operands, geometry_.work(shape), {.any_type = true},
                            [&](const Epilogue& epilogue, Type result, char* y) {
                              const Int8Ending ending(result, factors_.data(), shifts_.data(), epilogue, y);
                              if (winograd_) return winograd_->convolve(image(), *type, offset, window, ending);
                              convolve_int8(image(), *type, offset, window, *filter_, ending);
                            });
  }

  Geometry geometry_;
  std::optional<Int8Filter> filter_;  // One of these two.
  std::optional<Int8WinogradFilter> winograd_;
  Bias factors_, shifts_;
  Chain chain_;
};

nb::object dynamic_quantize(nb::handle array) {
  const auto x = floats(array);
  if (!x) return declined();
  const Order order = order_of(*x);
  const Result codes(x->shape, order, Type::kUint8), scale({}, {}), zero({}, {}, Type::kUint8);
  unlocked(x->size(), [&] {
    const Quantization found = quantize_dynamically(dense(*x, order).floats(), x->size(), codes.data);
    *scale.floats() = found.scale, *zero.data = static_cast<char>(static_cast<int>(found.zero));
  });
  return nb::make_tuple(codes.array, scale.array, zero.array);
}

}  // namespace

void define_integers(nb::module_& module) {
  using Array = nb::handle;
  const auto any = nb::arg().none();
  nb::class_<Int8Layer>(module, "Int8Layer")
      .def(nb::init<const Geometry&, Array, Array, Array, Array, Array, const Chain*>(), nb::arg(), any, any, any, any,
           any, any)
      .def("convolve", &Int8Layer::convolve, any, any, nb::arg("operands"))
      .def("multiply", &Int8Layer::multiply, any, any, nb::arg("operands"));
  module.def("dynamic_quantize", dynamic_quantize);
}

}  // namespace graphrt
