// Functions of the normal distribution, for vectors of 16 lanes. One shuffle of those looks a number up among 32, so
// each of 32 short pieces has a polynomial of its own.
#pragma once

#include <array>

#include "base/simd.h"

namespace graphrt {

constexpr bool kHasPieces = kLanes == 16;
constexpr int kPieces = 32, kPieceTerms = 5;
constexpr float kPiecesInOne = 5.25f;

// Taylor's terms of f(-a), about the middle of each piece and in its own units. The last piece is 0, and has no end.
using Pieces = std::array<std::array<float, kPieces>, kPieceTerms>;

// The terms of P(X < -a) about `a`. Its derivatives are the density times Hermite's polynomials.
constexpr std::array<double, kPieceTerms + 1> tail_terms(double a) {
  double inverse_density = 0, central = 0;
  for (double n = 0, even = 2.5066282746310002, odd = a; n < 100; n++) {
    inverse_density += even, central += odd;
    even *= a * a / (2 * n + 2), odd *= a * a / (2 * n + 3);
  }
  std::array<double, kPieceTerms + 1> terms{0.5 - central / inverse_density};
  double hermite = 1, before = 0, factor = 1 / inverse_density;
  for (int n = 1; n <= kPieceTerms; n++) {
    terms[n] = hermite * (factor /= -n);
    const double next = a * hermite - (n - 1) * before;
    before = hermite, hermite = next;
  }
  return terms;
}

// For f(x) = P(X < x), or with `of_slope` for the slope of x times that.
constexpr Pieces normal_pieces(bool of_slope) {
  Pieces pieces{};
  for (int piece = 0; piece < kPieces - 1; piece++) {
    const double a = piece / double{kPiecesInOne};
    const auto terms = tail_terms(a);
    double unit = 1;
    for (int n = 0; n < kPieceTerms; n++, unit /= kPiecesInOne) {
      pieces[n][piece] = static_cast<float>(unit * (of_slope ? (n + 1) * (terms[n] + a * terms[n + 1]) : terms[n]));
    }
  }
  return pieces;
}

alignas(64) inline constexpr Pieces kProbabilityBelow = normal_pieces(false), kGeluSlope = normal_pieces(true);

// For a function with f(x) = 1 - f(-x).
INLINE Vec from_pieces(const Pieces& pieces, Vec x) {
  const Vec a = at_most(abs(x), splat((kPieces - 1) / kPiecesInOne)), rounded = a * kPiecesInOne + kRounder;
  const Vec offset = a * kPiecesInOne - (rounded - kRounder);
  const IntVec piece = reinterpret_cast<IntVec>(rounded);
  const auto term = [&](int n) ALWAYS { return look_up(pieces[n].data(), piece); };
  Vec value = term(kPieceTerms - 1);
  UNROLL
  for (int n = kPieceTerms - 2; n >= 0; n--) value = value * offset + term(n);
  return x > 0.f ? 1.f - value : value;
}

}  // namespace graphrt
