#include "kernels/formula.h"

#include <algorithm>
#include <atomic>

namespace graphrt {
namespace {

constexpr int kMostFormulas = 1024;
constexpr Index kPiece = 256;  // Elements at a time, so that all the terms' results stay in the first cache.

std::atomic<const std::vector<Term>*> formulas[kMostFormulas];

void run_piece(const std::vector<Term>& terms, const Block& piece) {
  alignas(64) float results[kMostTerms][kPiece];
  auto data = [&](int n) { return n ? results[n - 1] : piece.in; };
  auto stride = [&](int n) { return n ? piece.columns : piece.in_stride; };
  for (size_t i = 0; i < terms.size(); i++) {
    const auto& [step, x, y] = terms[i];
    const bool is_last = i + 1 == terms.size();
    Block block = piece;
    block.in = data(x), block.in_stride = stride(x);
    if (!is_last) block.out = results[i], block.out_stride = piece.columns;
    const Plane operand = y < 0 ? Plane{reinterpret_cast<const char*>(&step.alpha)}
                                : Plane{reinterpret_cast<const char*>(data(y)), stride(y), 1};
    step.function(block, step.has_operand ? operand : Plane{}, step.alpha, step.beta);
  }
}

void run_formula(const Block& block, Plane, float number, float) {
  const std::vector<Term>& terms = *formulas[static_cast<int>(number)].load();
  const Index columns = std::clamp<Index>(block.columns, 1, kPiece), rows = kPiece / columns;
  for (Index row = 0; row < block.rows; row += rows) {
    for (Index column = 0; column < block.columns; column += columns) {
      run_piece(terms, {block.in + row * block.in_stride + column, block.in_stride,
                        block.out + row * block.out_stride + column, block.out_stride, std::min(rows, block.rows - row),
                        std::min(columns, block.columns - column)});
    }
  }
}

}  // namespace

std::optional<int> add_formula(std::vector<Term> terms) {
  const auto* kept = new std::vector<Term>(std::move(terms));
  for (int number = 0; number < kMostFormulas; number++) {
    const std::vector<Term>* none = nullptr;
    if (formulas[number].compare_exchange_strong(none, kept)) return number;
  }
  delete kept;
  return {};
}

std::optional<Step> find_formula(float number) {
  const auto* terms = number >= 0 && number < kMostFormulas ? formulas[static_cast<int>(number)].load() : nullptr;
  if (!terms) return {};
  float cycles = 0;
  for (const Term& term : *terms) cycles += term.step.cycles;
  return Step{run_formula, number, 0, false, cycles};
}

}  // namespace graphrt
