// One call from an XLA executable, read through the plain C interface, which later jaxlibs keep.
//
// Arrays are float32 and row-major. An operand that is absent, or a result that is not wanted, has the shape [0].
#pragma once

#include <span>
#include <stdexcept>
#include <string_view>

#include "base/tensor.h"
#include "kernels/window.h"
#include "xla/ffi/api/c_api.h"

namespace graphrt::xla {

// What does not fit is thrown, and XLA gives the message to the caller.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

class Call {
 public:
  explicit Call(const XLA_FFI_CallFrame& frame) : frame_(frame) {}

  // These have at least one element.
  Tensor operand(int index) const;
  Tensor result(int index) const;

  // The data of an array of this shape. The optional ones give null if it is absent.
  const float* operand(int index, const Dims& shape) const;
  float* result(int index, const Dims& shape) const;
  const float* optional_operand(int index, const Dims& shape) const;
  float* optional_result(int index, const Dims& shape) const;
  bool has_operand(int index) const;

  // These may be absent, or bfloat16.
  Tensor any_operand(int index) const;
  Tensor any_result(int index) const;

  std::span<const int64_t> integers(std::string_view name) const;
  Index integer(std::string_view name) const;
  float real(std::string_view name) const;
  std::string_view text(std::string_view name) const;

  // The attribute "window" lists a kernel size, stride, dilation and two pads for each spatial axis of two
  // channels-last shapes.
  Window window(const Dims& source, const Dims& target) const;

 private:
  const void* attribute(std::string_view name, XLA_FFI_AttrType type) const;

  const XLA_FFI_CallFrame& frame_;
};

void layer(const Call& call);
void layer_gradient(const Call& call);
void product(const Call& call);
void attention(const Call& call);
void attention_gradient(const Call& call);
void norm(const Call& call);
void norm_gradient(const Call& call);
void softmax(const Call& call);
void softmax_gradient(const Call& call);
void mean(const Call& call);
void pool(const Call& call);
void pool_gradient(const Call& call);

}  // namespace graphrt::xla
