#include "kernels/halves.h"

#include "base/halves.h"
#include "base/threads.h"

namespace graphrt {
namespace {

template <class Half>
void convert(const Tensor& x, const Tensor& y, Index first, Index count) {
  const char* from = x.data + first * x.itemsize;
  char* to = y.data + first * y.itemsize;
  if (x.itemsize == 2) {
    for_vectors(count, [=](Index i, Index lanes) {
      store(reinterpret_cast<float*>(to) + i, Half::widen(load_halves(from + 2 * i, lanes)), lanes);
    });
  } else {
    for_vectors(count, [=](Index i, Index lanes) {
      store_halves(to + 2 * i, Half::narrow(load(reinterpret_cast<const float*>(from) + i, lanes)), lanes);
    });
  }
}

}  // namespace

void cast_halves(Format format, const Tensor& x, const Tensor& y) {
  constexpr Index kStretch = 1024;
  parallel_ranges(ceil_div(y.size(), kStretch), kStretch / 4, [&](Index first, Index last) {
    const Index start = first * kStretch, count = std::min(last * kStretch, y.size()) - start;
    (format == Format::kFloat16 ? convert<Float16> : convert<BFloat16>)(x, y, start, count);
  });
}

}  // namespace graphrt
