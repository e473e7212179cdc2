#include "kernels/units.h"

#include <atomic>
#include <cstdlib>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "kernels/amx.h"
#include "kernels/dot.h"
#include "kernels/int8.h"

namespace graphrt {
namespace {

// Each is more than two tiles, and no multiple of one.
constexpr Index kRows = 37, kDepth = 139, kColumns = 43;

// Whole numbers so small that every format holds them, and that every sum is exact.
template <class T>
std::vector<T> sample(Index count, int lowest) {
  std::vector<T> values(count);
  for (Index i = 0; i < count; i++) values[i] = static_cast<T>(i * i / 7 % 251 + lowest);
  return values;
}

std::vector<float> product_in(Format format) {
  const std::vector<float> a = sample<float>(kRows * kDepth, 0), b = sample<float>(kDepth * kColumns, -128);
  const Packed panels(kDepth, kColumns, format);
  pack({b.data(), kDepth, kColumns, kColumns, 1}, nullptr, panels);
  std::vector<float> c(kRows * kColumns);
  multiply(a.data(), kDepth, kRows, panels, 0, kColumns, nullptr, c.data(), kColumns);
  return c;
}

std::vector<float> int8_product_on_tiles() {
  std::vector<char> a = sample<char>(kRows * kDepth, 0), b = sample<char>(kDepth * kColumns, -128);
  const Tensor x{a.data(), {1, kDepth, kRows}, {0, 1, kDepth}, 1};
  const Tensor w{b.data(), {1, kColumns, kDepth, 1, 1, 1}, {0, 1, kColumns, 0, 0, 0}, 1};
  std::vector<float> c(kRows * kColumns);
  convolve_int8(x, Type::kUint8, 0, {Axis{}, Axis{}, Axis{.size = kRows, .count = kRows}},
                Int8Filter(w, Type::kInt8, nullptr, nullptr, Unit::kTiles),
                {Type::kFloat32, nullptr, nullptr, {}, reinterpret_cast<char*>(c.data())});
  return c;
}

bool works(Unit unit) {
  if (unit == Unit::kVectors) return true;
  const std::vector<float> expected = product_in(Format::kFloat32);
  if (unit == Unit::kDots) return product_in(Format::kPairs) == expected;
  return product_in(Format::kTiles) == expected && int8_product_on_tiles() == expected;
}

// Their operands are rounded by an instruction of AVX512-BF16, which a virtual machine may hide.
bool has_tiles() {
  const char* setting = std::getenv("GRAPHRT_AMX");
  if (setting && std::string_view(setting) == "off") return false;
  return kHasTileInstructions && BFloatDot::available() && may_use_tiles();
}

// On Intel's cores, the dot product of pairs takes longer than two multiply-adds.
Unit fastest() {
  if (has_tiles() && works(Unit::kTiles)) return Unit::kTiles;
  const bool has_dots = !BFloatDot::kStandsIn && BFloatDot::available() && !processor().is_intel;
  return has_dots && works(Unit::kDots) ? Unit::kDots : Unit::kVectors;
}

// No lock, which a fork could leave taken: threads that come first together each find the same.
constexpr Unit kNotYet{-1};
std::atomic<Unit> chosen = kNotYet;

}  // namespace

Unit unit() { return chosen == kNotYet ? chosen = fastest() : chosen.load(); }

bool use_unit(Unit unit) {
  if (unit == Unit::kTiles && kHasTileInstructions && !has_tiles()) return false;
  if (unit == Unit::kDots && !BFloatDot::kStandsIn && !BFloatDot::available()) return false;
  if (!works(unit)) throw std::runtime_error("That unit does not give the plain kernels' results.");
  return chosen = unit, true;
}

}  // namespace graphrt
