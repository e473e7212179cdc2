// A step of a chain that is itself made of steps, each of which may read any earlier result.
#pragma once

#include <vector>

#include "kernels/elementwise.h"

namespace graphrt {

constexpr int kMostTerms = 24;

// `x` and `y` are 0 for the formula's operand, or n for the result of its nth term. A `y` of -1 is the step's alpha.
struct Term {
  Step step;
  int x, y;
};

// Keeps the formula for good, and gives its number. Nothing if there is no more room.
std::optional<int> add_formula(std::vector<Term> terms);

std::optional<Step> find_formula(float number);

}  // namespace graphrt
