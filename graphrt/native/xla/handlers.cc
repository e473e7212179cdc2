// The handlers that `jax.ffi` registers, and what surrounds each call.
#include <mutex>

#include "base/system.h"
#include "base/threads.h"
#include "kernels/conv.h"
#include "python/module.h"
#include "python/weights.h"
#include "xla/call.h"

namespace graphrt {
namespace {

constexpr Index kLargeBytes = 512 << 10;

Index bytes_of(const void* array) {
  const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(array);
  Index bytes = buffer.dtype == XLA_FFI_DataType_BF16 ? 2 : 4;
  for (int64_t axis = 0; axis < buffer.rank; axis++) bytes *= buffer.dims[axis];
  return bytes;
}

// XLA maps one block for all of a step's values afresh on each call, and with small pages the faults take a sixth of
// the time. A result is a part of that block, so the advice is rounded outwards. It changes no data.
void ask_for_huge_pages(const void* array) {
  const auto start = reinterpret_cast<uintptr_t>(static_cast<const XLA_FFI_Buffer*>(array)->data);
  const uintptr_t first = start / kHugePage * kHugePage, last = round_up(start + bytes_of(array), kHugePage);
  prefer_huge_pages(reinterpret_cast<char*>(first), last - first);
}

// XLA starts independent calls at once. Large ones take turns, or all but the first would be left with one thread.
void run(void (*kernel)(const xla::Call&), const XLA_FFI_CallFrame& frame) {
  static std::mutex turn;
  Index bytes = 0;
  for (int64_t i = 0; i < frame.args.size; i++) bytes += bytes_of(frame.args.args[i]);
  std::unique_lock lock(turn, std::defer_lock);
  if (bytes >= kLargeBytes) lock.lock();
  for (int64_t i = 0; i < frame.rets.size; i++) {
    if (bytes_of(frame.rets.rets[i]) >= kLargeBytes) ask_for_huge_pages(frame.rets.rets[i]);
  }
  kernel(xla::Call(frame));
  rest_soon();
}

template <auto kernel>
XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata& metadata = *reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
    metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata.traits = 0;
    return nullptr;
  }
  try {
    run(kernel, *frame);
    return nullptr;
  } catch (const std::exception& error) {
    const bool is_memory = dynamic_cast<const std::bad_alloc*>(&error);
    XLA_FFI_Error_Create_Args args{
        XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, is_memory ? "Out of memory." : error.what(),
        is_memory ? XLA_FFI_Error_Code_RESOURCE_EXHAUSTED : XLA_FFI_Error_Code_INVALID_ARGUMENT};
    return frame->api->XLA_FFI_Error_Create(&args);
  }
}

constexpr std::pair<const char*, XLA_FFI_Handler*> kHandlers[] = {
    {"layer", handler<xla::layer>},
    {"layer_gradient", handler<xla::layer_gradient>},
    {"product", handler<xla::product>},
    {"attention", handler<xla::attention>},
    {"attention_gradient", handler<xla::attention_gradient>},
    {"norm", handler<xla::norm>},
    {"norm_gradient", handler<xla::norm_gradient>},
    {"softmax", handler<xla::softmax>},
    {"softmax_gradient", handler<xla::softmax_gradient>},
    {"mean", handler<xla::mean>},
    {"pool", handler<xla::pool>},
    {"pool_gradient", handler<xla::pool_gradient>},
};

// The packed weights for `layer`, from [groups, outputs, inputs, depth, height, width].
nb::object pack_filter(nb::handle weights, nb::handle factors, bool half) {
  const auto w = floats(weights);
  require(w && w->rank() == 6, "The weights must be float32, with 6 dims.");
  const Filter filter(*w, checked_vector(factors, w->shape[0] * w->shape[1]),
                      half ? rounded_format() : Format::kFloat32);
  const Result packed({filter.size()}, row_major(1));
  std::memcpy(packed.data, filter.data, filter.size() * sizeof(float));
  return packed.array;
}

}  // namespace

void define_xla_handlers(nanobind::module_& module) {
  module.def("pack_filter", pack_filter, nb::arg(), nb::arg().none(), nb::arg());
  nanobind::dict handlers;
  for (auto [name, function] : kHandlers) handlers[name] = nanobind::capsule(reinterpret_cast<void*>(function));
  module.attr("XLA_HANDLERS") = handlers;
}

}  // namespace graphrt
