#include "xla/call.h"

namespace graphrt::xla {
namespace {

constexpr Index kLargest = Index{1} << 30;  // Of an attribute, so that sums and products of a few cannot overflow.

template <class Kind>
Tensor tensor_at(int index, int64_t count, const Kind* kinds, void* const* buffers, Kind buffer_kind,
                 bool takes_halves) {
  require(index < count && kinds[index] == buffer_kind, "An array is missing.");
  const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(buffers[index]);
  const bool is_rounded = takes_halves && buffer.dtype == XLA_FFI_DataType_BF16;
  require((is_rounded || buffer.dtype == XLA_FFI_DataType_F32) && buffer.rank >= 1 && buffer.rank <= kMaxRank,
          "An array must be float32, with 1 to 8 dims.");
  Tensor x{static_cast<char*>(buffer.data), {}, {}, is_rounded ? 2 : 4};
  for (int axis = 0; axis < buffer.rank; axis++) x.shape.push(buffer.dims[axis]);
  x.strides = dense_strides(x.shape, row_major(x.rank()));
  return x;
}

Tensor at(const XLA_FFI_Args& all, int i, bool takes_halves = false) {
  return tensor_at(i, all.size, all.types, all.args, XLA_FFI_ArgType_BUFFER, takes_halves);
}
Tensor at(const XLA_FFI_Rets& all, int i, bool takes_halves = false) {
  return tensor_at(i, all.size, all.types, all.rets, XLA_FFI_RetType_BUFFER, takes_halves);
}

Tensor filled(const Tensor& x) {
  require(x.size() > 0, "An array is empty.");
  return x;
}

float* data_of(const Tensor& x, const Dims& shape) {
  require(x.size() == 0 || x.shape == shape, "The arrays' shapes do not fit each other.");
  return x.size() ? x.floats() : nullptr;
}

}  // namespace

Tensor Call::operand(int index) const { return filled(at(frame_.args, index)); }
Tensor Call::result(int index) const { return filled(at(frame_.rets, index)); }
const float* Call::operand(int index, const Dims& shape) const { return data_of(operand(index), shape); }
float* Call::result(int index, const Dims& shape) const { return data_of(result(index), shape); }
const float* Call::optional_operand(int index, const Dims& shape) const {
  return data_of(at(frame_.args, index), shape);
}
float* Call::optional_result(int index, const Dims& shape) const {
  return index < frame_.rets.size ? data_of(at(frame_.rets, index), shape) : nullptr;
}
Tensor Call::any_operand(int index) const { return at(frame_.args, index, true); }
Tensor Call::any_result(int index) const {
  return index < frame_.rets.size ? at(frame_.rets, index, true) : Tensor{nullptr, {0}, {1}};
}
bool Call::has_operand(int index) const { return at(frame_.args, index).size() > 0; }

const void* Call::attribute(std::string_view name, XLA_FFI_AttrType type) const {
  const XLA_FFI_Attrs& all = frame_.attrs;
  for (int64_t i = 0; i < all.size; i++) {
    if (std::string_view(all.names[i]->ptr, all.names[i]->len) == name && all.types[i] == type) return all.attrs[i];
  }
  throw std::invalid_argument("An attribute is missing, or is of the wrong kind.");
}

std::span<const int64_t> Call::integers(std::string_view name) const {
  const auto& array = *static_cast<const XLA_FFI_Array*>(attribute(name, XLA_FFI_AttrType_ARRAY));
  require(array.dtype == XLA_FFI_DataType_S64, "An attribute must be int64.");
  const std::span values(static_cast<const int64_t*>(array.data), array.size);
  for (int64_t value : values) require(-kLargest <= value && value <= kLargest, "An attribute is too large.");
  return values;
}

Index Call::integer(std::string_view name) const {
  require(integers(name).size() == 1, "An attribute must be one number.");
  return integers(name)[0];
}

float Call::real(std::string_view name) const {
  const auto& scalar = *static_cast<const XLA_FFI_Scalar*>(attribute(name, XLA_FFI_AttrType_SCALAR));
  require(scalar.dtype == XLA_FFI_DataType_F32, "An attribute must be float32.");
  return *static_cast<const float*>(scalar.value);
}

std::string_view Call::text(std::string_view name) const {
  const auto& span = *static_cast<const XLA_FFI_ByteSpan*>(attribute(name, XLA_FFI_AttrType_STRING));
  return {span.ptr, span.len};
}

Window Call::window(const Dims& source, const Dims& target) const {
  const int space = source.rank() - 2;
  require(space >= 0 && space <= 3 && target.rank() == source.rank() && target[0] == source[0],
          "The images must have one batch size, and at most 3 spatial dims.");
  const auto values = space ? integers("window") : std::span<const int64_t>();
  require(std::ssize(values) == 5 * space, "The window needs five numbers for each spatial axis.");
  Window window;
  for (int i = 0; i < space; i++) {
    Axis& axis = window[3 - space + i];
    axis = {source[1 + i], values[5 * i], values[5 * i + 1], values[5 * i + 2], values[5 * i + 3], target[1 + i]};
    require(axis.kernel > 0 && axis.stride > 0 && axis.dilation > 0 && axis.reach() <= kLargest,
            "The window's sizes, strides and dilations must be positive, and not huge.");
  }
  require(1.0 * window[0].stride * window[1].stride * window[2].stride <= 4096, "The strides are too large.");
  return window;
}

}  // namespace graphrt::xla
