#include "kernels/elementwise.h"

#include "base/walk.h"
#include "kernels/codes.h"
#include "kernels/copy.h"
#include "kernels/functions.h"

namespace graphrt {
namespace {

constexpr Index kBlock = 2048;  // Elements at a time, so that they stay in the first cache.

// Rows that follow one another in memory are one long row.
Block flattened(Block block, Plane operand) {
  const Index columns = block.columns;
  if (block.in_stride == columns && block.out_stride == columns &&
      operand.row_stride == operand.column_stride * columns) {
    block.columns *= block.rows, block.rows = 1;
  }
  return block;
}

template <auto function>
void unary(const Block& given, Plane, float alpha, float beta) {
  const Block block = flattened(given, {});
  const auto apply = [=](Vec x) ALWAYS {
    if constexpr (std::is_invocable_v<decltype(function), Vec>) {
      return function(x);
    } else {
      return function(x, alpha, beta);
    }
  };
  for (Index row = 0; row < block.rows; row++) {
    map_vectors(block.in + row * block.in_stride, block.columns, block.out + row * block.out_stride, apply);
  }
}

// An operand of codes has alpha as its scale, and beta as its zero point.
template <auto function, Type kType = Type::kFloat32>
void binary(const Block& given, Plane operand, float alpha, float beta) {
  const Block block = flattened(given, operand);
  auto read = [=](const char* from, Index lanes) ALWAYS {
    return size_of(kType) > 1 ? load_as<kType>(from, lanes) : from_codes(load_as<kType>(from, lanes), alpha, beta);
  };
  for (Index row = 0; row < block.rows; row++) {
    const char* other = operand.data + row * operand.row_stride * size_of(kType);
    const float* in = block.in + row * block.in_stride;
    float* out = block.out + row * block.out_stride;
    if (operand.column_stride) {
      for_vectors(block.columns, [&](Index i, Index lanes) ALWAYS {
        store(out + i, function(load(in + i, lanes), read(other + i * size_of(kType), lanes)), lanes);
      });
    } else {
      for_vectors(block.columns, [&, value = splat(read(other, 1)[0])](Index i, Index lanes)
                                     ALWAYS { store(out + i, function(load(in + i, lanes), value), lanes); });
    }
  }
}

INLINE Vec add(Vec x, Vec y) { return x + y; }
INLINE Vec sub(Vec x, Vec y) { return x - y; }
INLINE Vec sub_from(Vec x, Vec y) { return y - x; }
INLINE Vec mul(Vec x, Vec y) { return x * y; }
INLINE Vec div(Vec x, Vec y) { return x / y; }
INLINE Vec div_into(Vec x, Vec y) { return y / x; }
INLINE Vec prelu(Vec x, Vec slope) { return x > 0.f ? x : x * slope; }
INLINE Vec second(Vec, Vec y) { return y; }
INLINE Vec is_above(Vec x, Vec y) { return x > y ? splat(1) : Vec{}; }
INLINE Vec is_below(Vec x, Vec y) { return is_above(y, x); }
INLINE Vec is_at_least(Vec x, Vec y) { return x >= y ? splat(1) : Vec{}; }
INLINE Vec is_at_most(Vec x, Vec y) { return is_at_least(y, x); }
INLINE Vec where_set(Vec flag, Vec y) { return flag != 0.f ? y : Vec{}; }
INLINE Vec where_clear(Vec flag, Vec y) { return flag != 0.f ? Vec{} : y; }
INLINE Vec bits_or(Vec x, Vec y) {
  return reinterpret_cast<Vec>(reinterpret_cast<BitsVec>(x) | reinterpret_cast<BitsVec>(y));
}

INLINE Vec neg(Vec x) { return -x; }
INLINE Vec square(Vec x) { return x * x; }
INLINE Vec reciprocal(Vec x) { return 1.f / x; }
INLINE Vec rsqrt(Vec x) { return 1.f / sqrt(x); }
INLINE Vec affine(Vec x, float scale, float shift) { return x * scale + shift; }
INLINE Vec leaky_relu(Vec x, float alpha, float) { return prelu(x, splat(alpha)); }
INLINE Vec elu(Vec x, float alpha, float) { return x > 0.f ? x : alpha * expm1(at_most(x, Vec{})); }

template <auto function, Type kType = Type::kFloat32>
constexpr Step kBinary = {binary<function, kType>, 0, 0, true, 2, kType};
template <auto function, int cycles = 1>
constexpr Step kUnary = {unary<function>, 0, 0, false, cycles};

constexpr std::pair<std::string_view, Step> kSteps[] = {
    {"add", kBinary<add>},
    {"sub", kBinary<sub>},
    {"sub_from", kBinary<sub_from>},
    {"mul", kBinary<mul>},
    {"div", kBinary<div>},
    {"div_into", kBinary<div_into>},
    {"maximum", kBinary<maximum>},
    {"minimum", kBinary<minimum>},
    {"prelu", kBinary<prelu>},
    {"is_above", kBinary<is_above>},
    {"is_below", kBinary<is_below>},
    {"is_at_least", kBinary<is_at_least>},
    {"is_at_most", kBinary<is_at_most>},
    {"where_set", kBinary<where_set>},
    {"where_clear", kBinary<where_clear>},
    {"bits_or", kBinary<bits_or>},
    {"add_uint8", kBinary<add, Type::kUint8>},
    {"add_int8", kBinary<add, Type::kInt8>},
    {"add_bfloat16", kBinary<add, Type::kBFloat16>},
    {"to_uint8", kUnary<to_codes<0>, 5>},
    {"to_int8", kUnary<to_codes<-128>, 5>},
    {"from_codes", kUnary<from_codes>},
    {"affine", kUnary<affine>},
    {"clip", kUnary<clamp>},
    {"neg", kUnary<neg>},
    {"abs", kUnary<abs>},
    {"square", kUnary<square>},
    {"reciprocal", kUnary<reciprocal, 4>},
    {"sqrt", kUnary<sqrt, 5>},
    {"rsqrt", kUnary<rsqrt, 9>},
    {"exp", kUnary<exp, 8>},
    {"erf", kUnary<erf, 12>},
    {"tanh", kUnary<tanh, 10>},
    {"relu", kUnary<relu>},
    {"leaky_relu", kUnary<leaky_relu>},
    {"elu", kUnary<elu, 8>},
    {"sigmoid", kUnary<sigmoid, 8>},
    {"silu", kUnary<silu, 8>},
    {"mish", kUnary<mish, 10>},
    {"gelu", kUnary<gelu, 12>},
    {"gelu_tanh", kUnary<gelu_tanh, 10>},
    {"hard_sigmoid", kUnary<hard_sigmoid, 2>},
    {"hard_swish", kUnary<hard_swish, 2>},
};

Activation activation_of(const Step& step) {
  if (step.name == "relu") return Activation::kRelu;
  if (step.name == "clip") return Activation::kClip;
  return step.name == "hard_swish" ? Activation::kHardSwish : Activation::kOther;
}

bool starts_with_residual(std::span<const Step> steps, bool varies) {
  return varies && !steps.empty() && (steps[0].name == "add" || steps[0].name == "add_bfloat16");
}

// `x` broadcast to `y`, with a stride of 0 or 1 along the axis that is innermost in `y`.
Held spread(const Tensor& x, const Tensor& y, const Order& order) {
  const Tensor view = *broadcast_to(x, y.shape);
  for (int axis = 0; axis < y.rank(); axis++) {
    if (y.shape[axis] > 1 && y.strides[axis] == 1 && view.strides[axis] != 0 && view.strides[axis] != 1) {
      Tensor own = view;  // Only its own elements are copied.
      for (int i = 0; i < y.rank(); i++) own.shape[i] = view.strides[i] ? y.shape[i] : 1;
      Held copied = dense(own, order);
      static_cast<Tensor&>(copied) = *broadcast_to(copied, y.shape);
      return copied;
    }
  }
  return Held(view);
}

}  // namespace

std::optional<Step> find_step(std::string_view name, float alpha, float beta) {
  for (auto [known, step] : kSteps) {
    if (known == name) return Step{step.function, alpha, beta, step.has_operand, step.cycles, step.operand_type, known};
  }
  return {};
}

void read_as_floats(Plane from, Type type, float* to, Index stride, Index rows, Index columns) {
  const auto read = type == Type::kUint8  ? binary<second, Type::kUint8>
                    : type == Type::kInt8 ? binary<second, Type::kInt8>
                                          : binary<second>;
  read({to, stride, to, stride, rows, columns}, from, 1, 0);
}

void run_chain(const Tensor& x, Type type, std::span<const Step> steps, const Tensor* operands, const Tensor& y,
               const Order& order) {
  Tensor views[kMostSteps + 2];
  Buffer copies[kMostSteps + 2];
  check_room(steps.size(), kMostSteps);
  size_t count = 0;
  auto add_view = [&](Held held) { copies[count] = std::move(held.buffer), views[count++] = held; };
  add_view(Held(y));
  add_view(spread(x, y, order));
  float cycles = 2;
  for (size_t i = 0; i < steps.size(); i++) {
    if (steps[i].has_operand) add_view(spread(operands[i], y, order));
    cycles += steps[i].cycles;
  }
  const Walk walk(order, {views, count});
  walk.each_block(kBlock, kBlock, cycles / kLanes, [&](const Walk::Offsets& at, Index rows, Index columns) {
    auto plane = [&](int t) {
      return Plane{views[t].data + at[t] * views[t].itemsize, walk.row_stride(t), walk.column_stride(t)};
    };
    alignas(64) float room[2 * kBlock];  // For a result that is not yet bytes.
    float* out = y.itemsize == 1 ? room : y.floats() + at[0];
    const Index stride = y.itemsize == 1 ? columns : walk.row_stride(0);
    const Block in_place{out, stride, out, stride, rows, columns};
    Block block{reinterpret_cast<const float*>(plane(1).data), walk.row_stride(1), out, stride, rows, columns};
    if (type != Type::kFloat32 || (columns > 1 && walk.column_stride(1) == 0) || steps.empty()) {
      read_as_floats(plane(1), type, out, stride, rows, columns);
      block = in_place;
    }
    int next = 2;
    for (const Step& step : steps) {
      step.function(block, step.has_operand ? plane(next++) : Plane{}, step.alpha, step.beta);
      block = in_place;
    }
    if (y.itemsize == 1) store_codes(room, rows * columns, y.data + at[0]);
  });
}

void apply_in_place(const Step& step, float* values, Index count) {
  step.function({values, count, values, count, 1, count}, {}, step.alpha, step.beta);
}

Finish Epilogue::finish_at(Index row, Index column) const {
  Finish finish{.rounded = rounded, .rounded_stride = rounded_stride};
  if (starts_with_residual(steps, operands[0].column_stride)) {
    finish.residual = operands[0].data, finish.residual_size = size_of(steps[0].operand_type);
    finish.residual_stride = operands[0].row_stride * finish.residual_size;
  }
  if (const Step* next = steps.data() + finish.steps(); finish.steps() < steps.size() && !next->has_operand) {
    const Activation activation = activation_of(*next);
    if (rounded || activation != Activation::kOther) {
      finish.activation = activation, finish.alpha = next->alpha, finish.beta = next->beta, finish.step = next;
    }
  }
  return finish.from(row, column);
}

bool Epilogue::is_all_finish(std::span<const Step> steps, bool varies) {
  steps = steps.subspan(starts_with_residual(steps, varies));
  return steps.empty() || (steps.size() == 1 && !steps[0].has_operand);
}

void Epilogue::apply(float* y, Index stride, Index row, Index rows, Index column, Index columns, size_t first) const {
  apply_at(y + row * stride + column, stride, row, rows, column, columns, first);
}

void Epilogue::apply_at(float* block, Index stride, Index row, Index rows, Index column, Index columns,
                        size_t first) const {
  if (first == steps.size()) return;
  const Index at_once = steps.size() > first + 1 ? ceil_div(kBlock, columns) : rows;
  for (Index done = 0; done < rows; done += at_once) {
    float* start = block + done * stride;
    const Block some{start, stride, start, stride, std::min(at_once, rows - done), columns};
    for (size_t i = first; i < steps.size(); i++) {
      Plane operand = operands[i];
      const Index at = (row + done) * operand.row_stride + column * operand.column_stride;
      if (operand.data) operand.data += at * size_of(steps[i].operand_type);
      steps[i].function(some, operand, steps[i].alpha, steps[i].beta);
    }
  }
}

int Epilogue::large_operand(Index stride) const {
  for (size_t i = 0; i < steps.size(); i++) {
    if (steps[i].has_operand && operands[i].row_stride == stride && operands[i].column_stride)
      return static_cast<int>(i);
  }
  return -1;
}

}  // namespace graphrt
