// Chains of elementwise steps. A chain runs by itself, or as the epilogue of a product. Either way it is applied to
// one block at a time, while that is in the cache.
#pragma once

#include <span>
#include <string_view>

#include "base/tensor.h"
#include "kernels/finish.h"

namespace graphrt {

constexpr int kMostSteps = 10;

// An operand within a block. Its column stride is 1, or 0 where it is broadcast.
struct Plane {
  const char* data = nullptr;
  Index row_stride = 0, column_stride = 0;  // In elements.
};

struct Block {
  const float* in;
  Index in_stride;
  float* out;  // May be `in`.
  Index out_stride;
  Index rows, columns;
};

struct Step {
  void (*function)(const Block&, Plane operand, float alpha, float beta);
  float alpha, beta;
  bool has_operand;
  float cycles;  // For each vector, roughly.
  Type operand_type = Type::kFloat32;
  std::string_view name = {};
};

// The step of this name, if there is one.
std::optional<Step> find_step(std::string_view name, float alpha, float beta);

// Floats or 8-bit codes, as floats.
void read_as_floats(Plane from, Type type, float* to, Index stride, Index rows, Index columns);

// y = steps(x). `x` and the steps' operands, listed by step, must broadcast to the shape of `y`, which is dense.
// 8-bit codes in `x` are read as floats. If `y` has bytes, the last step must give codes.
void run_chain(const Tensor& x, Type type, std::span<const Step> steps, const Tensor* operands, const Tensor& y,
               const Order& order);

// What becomes of a product before it leaves the cache. The result and the operands are seen as matrices, with a row
// for each position and a column for each channel.
struct Epilogue {
  std::span<const Step> steps;
  Plane operands[kMostSteps];
  uint16_t* rounded = nullptr;  // The result, if that is bfloat16. A Finish must then take all the steps.
  Index rounded_stride = 0;

  // The first steps, for a kernel to take in its registers, on the part of the result from `row` and `column` on.
  Finish finish_at(Index row, Index column) const;

  // Whether a Finish takes all these steps, given whether the first one's operand varies along a row.
  static bool is_all_finish(std::span<const Step> steps, bool varies);

  // The steps from `first` on, for a part of the result, which starts at `y` and has `stride` columns.
  void apply(float* y, Index stride, Index row, Index rows, Index column, Index columns, size_t first = 0) const;

  // The same for a block that lies anywhere, and stands for that part of the result.
  void apply_at(float* block, Index stride, Index row, Index rows, Index column, Index columns, size_t first = 0) const;

  // The first step whose operand is as large as the result, such as a residual; or -1.
  int large_operand(Index stride) const;
};

}  // namespace graphrt
