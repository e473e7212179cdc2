// What all the C++ shares, whatever instruction set it is compiled for.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#define ALWAYS __attribute__((always_inline))  // For a lambda.
#define INLINE inline ALWAYS

namespace graphrt {

using Index = std::ptrdiff_t;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index multiple) { return ceil_div(a, multiple) * multiple; }

}  // namespace graphrt
