// The matrix product under every product and convolution: C = A B + bias, with B packed.
#pragma once

#include "base/memory.h"
#include "base/tensor.h"
#include "kernels/finish.h"

namespace graphrt {

constexpr Index kTileRows = 6, kMostBlockRows = 40 * kTileRows, kFewWeights = 16384;

// kLanes and kPanel, for the code that all builds share.
extern const Index vector_width, panel_width;

// A row of this length spans an odd number of cache lines, so that the rows below it do not share its set of the cache.
constexpr Index odd_pitch(Index length) { return round_up(length, 32) + 16; }

// How B is stored. The sums are always float32.
enum class Format {
  kFloat32,
  kFloat16,  // These three are widened as they are read.
  kBFloat16,
  kInt8,   // With a factor for each column.
  kPairs,  // bfloat16, with each two rows interleaved for the processor's dot product. A is rounded to that too.
  kTiles,  // The same for the matrix unit, down to a whole tile.
};

inline bool rounds(Format format) { return format >= Format::kPairs; }
inline bool is_widened(Format format) { return format != Format::kFloat32 && !rounds(format); }

// The fastest format on this processor, for a product that may round. It is kFloat32 where rounding gains nothing.
Format rounded_format();

// The rows of A that the format's micro-kernel takes at once.
Index tile_rows(Format format);

// B as panels of kPanel columns, each row-major. The last is only as many vectors wide as it needs, filled with zeros.
struct Panels {
  float* data = nullptr;
  Index depth = 0, columns = 0;
  Format format = Format::kFloat32;
  Index most_cached = kFewWeights;  // No more than this stay in the cache from one block of A to the next.

  // For a product of so many rows in all. Over many, it matters little that the weights must first arrive.
  Panels for_rows(Index rows) const {
    return {data, depth, columns, format, rows >= 1024 ? 4 * kFewWeights : kFewWeights};
  }
  bool is_cached() const { return depth * columns <= most_cached; }

  // In words of 32 bits.
  static Index size(Index depth, Index columns, Format format = Format::kFloat32) {
    return Panels{nullptr, depth, columns, format}.column_words() * round_up(columns, vector_width);
  }
  Index column_words() const {
    const Index words = (depth + (1 << narrowing()) - 1) >> narrowing();
    return format == Format::kTiles ? round_up(words, vector_width) : words + (format == Format::kInt8);
  }
  // A word holds 2 to this power weights.
  int narrowing() const { return format == Format::kFloat32 ? 0 : format == Format::kInt8 ? 2 : 1; }

  Index width_at(Index column) const { return std::min(panel_width, round_up(columns - column, vector_width)); }
  float* at(Index row, Index column) const {
    return data + column * column_words() + (row * width_at(column) >> narrowing());
  }
  // Those of kInt8, which end the panel. Other formats have none.
  float* factors(Index column) const { return format == Format::kInt8 ? at(round_up(depth, 4), column) : nullptr; }
};

// Panels that own their memory.
struct Packed : Panels {
  Packed() = default;
  Packed(Index depth, Index columns, Format format = Format::kFloat32)
      : Panels{nullptr, depth, columns, format}, buffer(size(depth, columns, format)) {
    data = buffer.data();
  }

  Buffer buffer;
};

// Fill rows `first_row` onwards of the panel that starts at `column`, or of all panels. `factors` scale the columns.
// What the format cannot hold is rounded, but kInt8 takes only its codes. Rows must come in order.
void pack_panel(const Matrix& b, const float* factors, const Panels& panels, Index first_row, Index column);
void pack(const Matrix& b, const float* factors, const Panels& panels);

// The same for a piece of B that starts at `first_row`, and at the panel of `first_column`. `factors` are the piece's.
void pack_piece(const Matrix& piece, const float* factors, const Panels& panels, Index first_row, Index first_column);

// Memory that is worth fetching while a product runs. It need not exist.
struct Upcoming {
  uintptr_t start = 0;
  Index bytes = 0;
};

// A block of A. Each row is `runs` stretches of `length` elements that lie anywhere, as a convolution's window does.
// Run r of row i starts at starts[r * count + i].
struct Rows {
  const float* const* starts;
  Index count, runs, length;
  bool is_rounded = false;  // Each element is a pair of bfloat16. Only a format that rounds takes that.
  Upcoming upcoming = {};   // What the caller reads next, if that is not the rows after these.
};

// Where a product goes. All pointers are to column 0.
struct Sums {
  float* data;
  Index stride;
  const float* bias = nullptr;
  bool adds = false;  // To what is there, in place of a bias.
  Finish finish = {};
};

// Columns `first` up to `last` of the product, where `first` starts a panel.
void multiply(const Rows& a, const Panels& b, Index first, Index last, const Sums& c);

// At most kMostBlockRows evenly spaced rows.
class EvenRows : public Rows {
 public:
  EvenRows(const float* a, Index stride, Index count, Index length, bool is_rounded = false)
      : Rows{room_, count, 1, length, is_rounded} {
    check_room(count, kMostBlockRows);
    for (Index row = 0; row < count; row++) room_[row] = a + row * stride;
  }
  EvenRows(const EvenRows&) = delete;

 private:
  const float* room_[kMostBlockRows];
};

inline void multiply(const float* a, Index a_stride, Index rows, const Panels& b, Index first, Index last,
                     const float* bias, float* c, Index c_stride) {
  multiply(EvenRows(a, a_stride, rows, b.depth), b, first, last, {c, c_stride, bias});
}

}  // namespace graphrt
