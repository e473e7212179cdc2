// From the sums of an 8-bit product to its result, and from floats to the codes of the next one.
#include <array>
#include <cmath>

#include "base/threads.h"
#include "kernels/codes.h"
#include "kernels/dot.h"
#include "kernels/int8.h"

namespace graphrt {
namespace {

INLINE Vec exact_sums(const int32_t* sums) {
  return __builtin_convertvector(*reinterpret_cast<const UnalignedIntVec*>(sums), Vec);
}

float lowest_code(const Step& step) { return step.name == "to_int8" ? -128 : 0; }

// The steps that end most quantised layers, in one pass: perhaps a residual, for which the sums are rounded to codes
// before other codes are added; perhaps a ReLU; and the rounding to the result's codes. All scales are merged, so that
// the values count in steps of the next codes.
class Requantizing {
 public:
  // False if the epilogue is another, or if a number is not finite.
  bool read(const Int8Ending& ending, const Int8Sums& sums) {
    const Step& last = ending.epilogue.steps.back();
    auto rest = ending.epilogue.steps.first(ending.epilogue.steps.size() - 1);
    const bool has_relu = !rest.empty() && rest.back().name == "relu";
    rest = rest.first(rest.size() - has_relu);
    last_ = range_of(last), zero_ = static_cast<uint8_t>(static_cast<int>(last.beta));
    if (has_relu) last_.low = 0;
    if (!(last.alpha > 0) || !scale_columns(ending, sums, rest.empty() ? last.alpha : rest[0].alpha)) return false;
    if (rest.empty()) return true;
    if (rest.size() != 3 || !rest[0].name.starts_with("to_") || rest[1].name != "from_codes") return false;
    if (!rest[2].name.starts_with("add_") || !ending.epilogue.operands[2].column_stride) return false;
    first_ = range_of(rest[0]), residual_ = ending.epilogue.operands[2], type_ = rest[2].operand_type;
    own_ = rest[1].alpha / last.alpha, other_ = rest[2].alpha / last.alpha;
    offset_ = (rest[0].beta - rest[1].beta) * own_ - rest[2].beta * other_;
    return std::isfinite(1024 * (std::abs(own_) + std::abs(other_)));
  }

  void apply(const Int8Sums& sums, char* y, Index stride) const {
    if (type_ == Type::kUint8) return apply<Type::kUint8>(sums, y, stride);
    type_ == Type::kInt8 ? apply<Type::kInt8>(sums, y, stride) : apply<Type::kFloat32>(sums, y, stride);
  }

 private:
  struct Range {
    float low, high;
  };
  static Range range_of(const Step& step) {
    return {lowest_code(step) - step.beta, lowest_code(step) + 255 - step.beta};
  }

  bool scale_columns(const Int8Ending& ending, const Int8Sums& sums, float scale) {
    Vec odd{};
    for_vectors(sums.columns, [&](Index i, Index lanes) {
      const Vec factors = (ending.factors ? load(ending.factors + sums.column + i, lanes) : splat(1)) / scale;
      const Vec shifts = ending.shifts ? load(ending.shifts + sums.column + i, lanes) / scale : Vec{};
      store(factors_ + i, factors), store(shifts_ + i, shifts);
      odd += factors * 0.f + shifts * 0.f;
    });
    return sum_lanes(odd) == 0;
  }

  // Without a residual, `kResidual` is float32.
  template <Type kResidual>
  void apply(const Int8Sums sums, char* y, Index stride) const {
    const Range first = first_, last = last_;
    const float own = own_, other = other_, offset = offset_;
    const uint8_t zero = zero_;
    const char* const codes = residual_.data;
    for (Index row = 0; row < sums.rows; row++, y += stride) {
      const int32_t* from = sums.data + row * sums.stride;
      const Index start = (sums.row + row) * residual_.row_stride + sums.column;
      write_codes(sums.columns, zero, y, [=, this](Index i, Index lanes) ALWAYS {
        Vec x = exact_sums(from + i) * load(factors_ + i) + load(shifts_ + i);
        if constexpr (kResidual != Type::kFloat32) {
          x = (clamp(x, first.low, first.high) + kRounder) - kRounder;
          x = x * own + (load_as<kResidual>(codes + start + i, lanes) * other + offset);
        }
        return reinterpret_cast<IntVec>(clamp(x, last.low, last.high) + kRounder);
      });
    }
  }

  alignas(64) float factors_[Int8Sums::kMostColumns], shifts_[Int8Sums::kMostColumns];
  Range first_{}, last_{};
  float own_ = 0, other_ = 0, offset_ = 0;
  uint8_t zero_ = 0;
  Plane residual_;
  Type type_ = Type::kFloat32;
};

void to_floats(const Int8Ending& ending, const Int8Sums sums, float* y, Index stride) {
  const float *factors = ending.factors, *shifts = ending.shifts;
  for (Index row = 0; row < sums.rows; row++) {
    for_vectors(sums.columns, [=](Index i, Index lanes) ALWAYS {
      const Vec exact = exact_sums(sums.data + row * sums.stride + i);
      const Vec scaled = factors ? exact * load(factors + sums.column + i, lanes) : exact;
      store(y + row * stride + i, shifts ? scaled + load(shifts + sums.column + i, lanes) : scaled, lanes);
    });
  }
  ending.epilogue.apply_at(y, stride, sums.row, sums.rows, sums.column, sums.columns);
}

void to_bytes(const Int8Ending& ending, const Int8Sums& sums, char* y, Index stride) {
  if (Requantizing pass; pass.read(ending, sums)) return pass.apply(sums, y, stride);
  float* const floats = reinterpret_cast<float*>(sums.data);
  to_floats(ending, sums, floats, sums.stride);
  for (Index row = 0; row < sums.rows; row++) store_codes(floats + row * sums.stride, sums.columns, y + row * stride);
}

// Take off the first step, if it has this name and a value for each column. A dynamic scale is known only in a run.
const float* take_vector(Epilogue& epilogue, std::string_view name) {
  const Plane operand = epilogue.operands[0];
  if (epilogue.steps.empty() || epilogue.steps[0].name != name || operand.row_stride || !operand.column_stride)
    return nullptr;
  epilogue.steps = epilogue.steps.subspan(1);
  std::copy(std::begin(epilogue.operands) + 1, std::end(epilogue.operands), epilogue.operands);
  return reinterpret_cast<const float*>(operand.data);
}

constexpr Index kPart = 16384;

}  // namespace

Int8Ending::Int8Ending(Type type, const float* given_factors, const float* given_shifts, const Epilogue& steps, char* y)
    : type(type), epilogue(steps), y(y) {
  factors = given_factors || given_shifts ? given_factors : take_vector(epilogue, "mul");
  shifts = given_shifts ? given_shifts : take_vector(epilogue, "add");
}

void Int8Ending::finish(const Int8Sums& sums, Index channels) const {
  char* const to = y + (sums.row * channels + sums.column) * size_of(type);
  if (type == Type::kFloat32) return to_floats(*this, sums, reinterpret_cast<float*>(to), channels);
  if (type != Type::kInt32) return to_bytes(*this, sums, to, channels);
  for (Index row = 0; row < sums.rows; row++) {
    std::memcpy(to + row * channels * 4, sums.data + row * sums.stride, sums.columns * 4);
  }
}

Quantization quantize_dynamically(const float* x, Index size, char* codes) {
  std::vector<std::array<float, 3>> parts(ceil_div(size, kPart));
  parallel_for(parts.size(), 0.3 * size, [&](Index part) {
    const float* from = x + part * kPart;
    Vec low{}, high{};
    IntVec odd{};
    for_vectors(std::min(kPart, size - part * kPart), [&](Index i, Index lanes) ALWAYS {
      const Vec v = load(from + i, lanes);
      low = at_most(low, v), high = at_least(high, v), odd |= v != v;
    });
    parts[part] = {fold_lanes(low, minimum), fold_lanes(high, maximum), sum_lanes(reinterpret_cast<Vec>(odd))};
  });
  float low = 0, high = 0, odd = 0;
  for (const auto& part : parts) low = std::min(low, part[0]), high = std::max(high, part[1]), odd += part[2];
  const float scale = odd + (high == low ? 1 : (high - low) / 255), exact = -low / scale;
  const float zero = exact == exact ? std::nearbyint(std::clamp(exact, 0.f, 255.f)) : 0;
  parallel_for(parts.size(), 0.6 * size, [=](Index part) {
    const Index start = part * kPart;
    write_codes(std::min(kPart, size - start), 0, codes + start, [=](Index i, Index lanes) ALWAYS {
      return __builtin_convertvector(to_codes<0>(load(x + start + i, lanes), scale, zero), IntVec);
    });
  });
  return {scale, zero};
}

}  // namespace graphrt
