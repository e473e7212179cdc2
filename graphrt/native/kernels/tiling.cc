#include "kernels/tiling.h"

#include "kernels/panels.h"

namespace graphrt {
namespace {

double cycles_of(Index rows, Index depth, Index columns) {
  return (rows + 4.0) * (depth + 8) * round_up(columns, kLanes) / (2 * kLanes);
}

}  // namespace

// With few weights, a block's rows should stay in the first cache until the epilogue is done. With many, each panel
// comes from far away, and should meet many rows.
Tiling::Tiling(Index rows, Index depth, Index columns, Index alike, Format format)
    : rows_(rows),
      columns_(columns),
      alike_(alike),
      tile_rows_(tile_rows(format)),
      cycles_(cycles_of(rows, depth, columns)) {
  if (format == Format::kTiles) {
    *this = of_gathered_rows(rows, ceil_div(depth, 2), columns, alike, tile_rows_);
    return;
  }
  const bool few_weights = depth * columns <= kFewWeights;
  const Index many_rows = is_widened(format) ? 144 : 96;  // Each block widens the weights again.
  cut(few_weights ? std::clamp<Index>(8192 / (std::min<Index>(depth, 384) + columns), 24, 192) : many_rows,
      kBlockColumns);
  share(cycles_ * alike > 4e5 ? 8 : 2, few_weights);
}

Tiling Tiling::of_gathered_rows(Index rows, Index depth, Index columns, Index alike, Index tile_rows) {
  Tiling tiling;
  tiling.rows_ = rows, tiling.columns_ = columns, tiling.alike_ = alike, tiling.tile_rows_ = tile_rows;
  tiling.cycles_ = cycles_of(rows, depth, columns);
  const Index room = depth * columns <= 2 * kFewWeights ? 16384 : 49152;
  tiling.cut(std::clamp<Index>(room / (depth + std::min<Index>(columns, 128)), 18, 72), 1024);
  tiling.share(4, rows >= columns);
  return tiling;
}

void Tiling::cut(Index block_rows, Index block_columns) {
  down_ = ceil_div(ceil_div(rows_, tile_rows_), std::max<Index>(block_rows / tile_rows_, 1));
  across_ = ceil_div(columns_, block_columns);
}

// Divide further, until each thread has about `tasks_each`.
void Tiling::share(Index tasks_each, bool rows_first) {
  const Index tiles = ceil_div(rows_, tile_rows_), panels = ceil_div(columns_, kPanel), threads = thread_count();
  const bool has_many_rows = rows_ >= 48 * threads && 8 * rows_ >= columns_;
  by_rows_ = rows_ >= columns_ || has_many_rows;
  if (threads == 1 || cycles_ * alike_ < kWorthSharing) return;
  const Index wanted = ceil_div(threads * tasks_each, alike_);
  if (rows_first && tiles >= 2 * wanted) down_ = std::max(down_, wanted);
  across_ = std::min(panels, std::max(across_, ceil_div(wanted, down_)));
  down_ = std::min(tiles, std::max(down_, ceil_div(wanted, across_)));
  if (tasks() * alike_ < 32 * threads && down_ % threads != 0) {  // Few tasks must come out even.
    if (has_many_rows) {
      down_ = round_up(down_, threads);
    } else if (across_ > 1 && round_up(across_, threads) <= panels) {
      across_ = round_up(across_, threads);
    } else if (across_ % threads != 0) {
      down_ = std::min(tiles, round_up(down_, threads));
    }
  }
}

// Each thread takes a stretch of the tasks, so one operand is divided among them. That is the larger one, or the rows
// if there are enough: a thread then reads only what it wrote itself in the layer before.
Tiling::Part Tiling::part(Index task) const {
  const Index i = by_rows_ ? task / across_ : task % down_, j = by_rows_ ? task % across_ : task / down_;
  const Index tiles = ceil_div(rows_, tile_rows_), panels = ceil_div(columns_, kPanel);
  const Index row = tiles * i / down_ * tile_rows_, end = std::min(rows_, tiles * (i + 1) / down_ * tile_rows_);
  return {row, end - row, panels * j / across_ * kPanel, std::min(columns_, panels * (j + 1) / across_ * kPanel)};
}

// It is cut across its longer side, since each piece reads all of the other operand.
Tiling::Part Tiling::piece_of(Part whole, Index first, Index last) const {
  const auto cut = [&](Index size, Index unit) {
    const Index units = ceil_div(size, unit);
    return Range{std::min(size, units * first / pieces() * unit), std::min(size, units * last / pieces() * unit)};
  };
  if (whole.rows >= whole.last - whole.first) {
    const Range rows = cut(whole.rows, tile_rows_);
    return {whole.row + rows.first, rows.last - rows.first, whole.first, whole.last};
  }
  const Range columns = cut(whole.last - whole.first, kPanel);
  return {whole.row, whole.rows, whole.first + columns.first, whole.first + columns.last};
}

}  // namespace graphrt
