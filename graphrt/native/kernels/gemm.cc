#include "kernels/gemm.h"

#include <array>
#include <utility>

#include "base/threads.h"
#include "kernels/copy.h"
#include "kernels/tile.h"

namespace graphrt {

const Index vector_width = kLanes, panel_width = kPanel;

namespace {

// So many rows of a panel are used by all of a block's tiles before the next ones are.
constexpr Index kDepth = 24576 / kPanel;

TileFunction tile_function(Format format, Index rows, Index columns) {
  static constexpr auto kFunctions = []<size_t... i>(std::index_sequence<i...>) {
    return std::array{multiply_tile<Floats, i / 2 / kTileVectors + 1, i / 2 % kTileVectors + 1, i % 2 == 1>...};
  }(std::make_index_sequence<kTileRows * kTileVectors * 2>());
  const Index shape = (rows - 1) * kTileVectors + (columns - 1) / kLanes;
  return format == Format::kFloat32 ? kFunctions[shape * 2 + (columns % kLanes != 0)] : narrow_tile(format, shape);
}

// A stretch of the depth: several whole runs, or a part of one.
struct Stretch {
  Index run, runs, begin, end;
};

// What is read after the `depth` rows from `start` on of the panel at `column`.
const float* next_weights(const Panels& b, Index start, Index depth, Index first, Index column, Index last) {
  if (column + kPanel < last) return b.at(start, column + kPanel);
  return start + depth < b.depth ? b.at(start + depth, first) : b.at(0, column) + b.column_words() * b.width_at(column);
}

// The tiles of a product, for one stretch of its depth.
class Tiles {
 public:
  Tiles(const Rows& a, Stretch stretch, const Panels& b, const Sums& c)
      : a_(a), b_(b), c_(c), run_(stretch.run), words_(stretch.runs * (stretch.end - stretch.begin)) {
    const Index terms = a.is_rounded ? 2 : 1;  // In each word of `a`.
    start_ = (stretch.run * a.length + stretch.begin) * terms, depth_ = words_ * terms, adds_ = start_ || c.adds;
    tile_.pitch = a.count, tile_.runs = stretch.runs, tile_.begin = stretch.begin, tile_.end = stretch.end;
    tile_.initial_stride = adds_ ? c.stride : 0, tile_.c_stride = c.stride;
    if (stretch.run + stretch.runs == a.runs && stretch.end == a.length) tile_.finish = c.finish;
  }

  // Each panel in turn meets all the rows, while the next one is fetched.
  // Narrow weights are widened once for all the tiles, by the first, while that waits for them to arrive.
  void down_panels(Index first, Index last) {
    const Index tiles = ceil_div(a_.count, kTileRows);
    const bool keeps = tiles > 1 && is_widened(b_.format);
    thread_local Scratch<float> widened;
    if (keeps) tile_.kept = widened.reserve(words_ * kPanel);
    tile_.ahead_step = std::min<Index>(64, ceil_div(kPanel * (a_.is_rounded ? 8 : 4) >> b_.narrowing(), tiles));
    for (Index column = first; column < last; column += kPanel) {
      tile_.ahead = reinterpret_cast<uintptr_t>(next_weights(b_, start_, depth_, first, column, last));
      down_panel(column, std::min(kPanel, last - column), keeps);
    }
  }

  // With weights that stay in the cache, a few rows at a time meet all the panels. So the result is written in order,
  // and what is worth fetching is the input that follows.
  void along_rows(Index first, Index last) {
    const Index panels = (last - first) / kPanel, rest = (last - first) % kPanel;
    const Upcoming upcoming = a_.upcoming.bytes ? a_.upcoming : following_rows();
    const Index terms = ceil_div(a_.count, kTileRows) * words_ * (panels + (rest > 0));
    tile_.ahead = upcoming.start, tile_.ahead_step = std::clamp<Index>(upcoming.bytes / terms + 1, 0, 64);
    if (last - first <= kPanel) return down_panel(first, last - first, false);
    tile_.step = {0, kPanel * b_.column_words(), kPanel, kPanel * tile_.finish.residual_size, kPanel, kPanel};
    for (Index row = 0; row < a_.count; row += kTileRows) {
      const Index rows = std::min(kTileRows, a_.count - row);
      place(row, first);
      run(tile_function(b_.format, rows, kPanel), kPanel, panels);
      if (rest) place(row, last - rest), run(tile_function(b_.format, rows, rest), rest, 1);
    }
  }

 private:
  // As much as the block's last run spans, after its end.
  Upcoming following_rows() const {
    const float* const* rows = a_.starts + (run_ + tile_.runs - 1) * a_.count;
    const auto end = reinterpret_cast<uintptr_t>(rows[a_.count - 1]);
    return {end + a_.length * 4, static_cast<Index>(end - reinterpret_cast<uintptr_t>(rows[0]))};
  }

  void down_panel(Index column, Index columns, bool keeps) {
    const Index down = kTileRows * c_.stride;
    const Finish& finish = tile_.finish;
    tile_.step = {
        kTileRows, 0, adds_ ? down : 0, kTileRows * finish.residual_stride, down, kTileRows * finish.rounded_stride};
    place(0, column);
    if (keeps) run(keeping_tile(b_.format, ceil_div(columns, kLanes)), columns, 1), tile_.at.b = tile_.kept;
    const Format format = keeps ? Format::kFloat32 : b_.format;
    run(tile_function(format, kTileRows, columns), columns, a_.count / kTileRows - keeps);
    if (const Index rest = a_.count % kTileRows) run(tile_function(format, rest, columns), columns, 1);
  }

  void place(Index row, Index column) {
    float* const c = c_.data + row * c_.stride + column;
    const float* const bias = c_.bias ? c_.bias + column : nullptr;
    const Finish finish = tile_.finish.from(row, column);
    tile_.at = {
        a_.starts + run_ * a_.count + row, b_.at(start_, column), adds_ ? c : bias, finish.residual, c, finish.rounded};
    tile_.factors = b_.factors(column);
  }

  void run(TileFunction function, Index columns, Index count) {
    tile_.count = count, tile_.last_lanes = (columns - 1) % kLanes + 1;
    function(tile_);
  }

  const Rows& a_;
  const Panels& b_;
  const Sums& c_;
  Index run_, words_, start_, depth_;
  bool adds_;
  Tile tile_{};
};

void multiply_stretch(const Rows& a, Stretch stretch, const Panels& b, Index first, Index last, const Sums& c) {
  Tiles tiles(a, stretch, b, c);
  const bool has_rows = a.count > kTileRows && a.runs * a.length > 0;
  if (has_rows && b.is_cached() && !is_widened(b.format)) return tiles.along_rows(first, last);
  tiles.down_panels(first, last);
}

}  // namespace

void pack_panel(const Matrix& b, const float* factors, const Panels& panels, Index first_row, Index column) {
  if (panels.format != Format::kFloat32) return pack_narrow_panel(b, factors, panels, first_row, column);
  const Index width = panels.width_at(column), columns = std::min(width, b.columns - column);
  const float* from = b.data + column * b.column_stride;
  float* to = panels.at(first_row, column);
  if (columns < width) std::fill_n(to, b.rows * width, 0.f);
  if (b.column_stride == 1) {
    for (Index row = 0; row < b.rows; row++) {
      for_vectors(columns, [&](Index i, Index lanes) {
        store(to + row * width + i, load(from + row * b.row_stride + i, lanes));
      });
    }
  } else if (b.row_stride == 1) {
    transpose(from, b.column_stride, to, width, b.rows, columns);
  } else {
    for (Index row = 0; row < b.rows; row++) {
      for (Index i = 0; i < columns; i++) to[row * width + i] = from[row * b.row_stride + i * b.column_stride];
    }
  }
  for (Index row = 0; factors && row < b.rows; row++) {
    for_vectors(columns, [&](Index i, Index lanes) {
      store(to + row * width + i, load(to + row * width + i) * load(factors + column + i, lanes));
    });
  }
}

void pack(const Matrix& b, const float* factors, const Panels& panels) { pack_piece(b, factors, panels, 0, 0); }

void pack_piece(const Matrix& piece, const float* factors, const Panels& panels, Index first_row, Index first_column) {
  const Panels rest{panels.at(0, first_column), panels.depth, panels.columns - first_column, panels.format};
  parallel_ranges(ceil_div(piece.columns, kPanel), 0.5 * piece.rows * kPanel, [&](Index first, Index last) {
    for (Index panel = first; panel < last; panel++) pack_panel(piece, factors, rest, first_row, panel * kPanel);
  });
}

void multiply(const Rows& rows, const Panels& b, Index first, Index last, const Sums& c) {
  if (b.format == Format::kTiles) return multiply_on_tiles(rows, b, first, last, c);
  const Rows a = rounds(b.format) ? in_pairs(rows) : rows;
  if (a.runs * a.length <= kDepth) {
    multiply_stretch(a, {0, a.runs, 0, a.length}, b, first, last, c);
  } else if (a.length <= kDepth) {
    const Index runs = ceil_div(a.runs, ceil_div(a.runs, kDepth / a.length));
    for (Index run = 0; run < a.runs; run += runs) {
      multiply_stretch(a, {run, std::min(runs, a.runs - run), 0, a.length}, b, first, last, c);
    }
  } else {
    const Index length = round_up(ceil_div(a.length, ceil_div(a.length, kDepth)), 16);
    for (Index run = 0; run < a.runs; run++) {
      for (Index begin = 0; begin < a.length; begin += length) {
        multiply_stretch(a, {run, 1, begin, std::min(begin + length, a.length)}, b, first, last, c);
      }
    }
  }
}

}  // namespace graphrt
