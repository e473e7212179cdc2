// The matrix product under every product and convolution: C = A B + bias, with B packed.
#pragma once

#include "base/memory.h"
#include "base/tensor.h"

namespace graphrt {

constexpr Index kTileRows = 6, kMostBlockRows = 40 * kTileRows;

// kLanes and kPanel, for the code that all builds share.
extern const Index vector_width, panel_width;

// A row of this length spans an odd number of cache lines, so that the rows below it do not share its set of the cache.
constexpr Index odd_pitch(Index length) { return round_up(length, 32) + 16; }

// How B is stored. The sums are always float32.
enum class Format {
  kFloat32,
  kFloat16,  // These two are widened as they are read.
  kBFloat16,
  kRounded,       // bfloat16, and A is rounded to that too.
  kRoundedPairs,  // The same, with each two rows interleaved for the processor's dot product.
};

inline bool rounds(Format format) { return format >= Format::kRounded; }

// The faster of the two formats that round, on this processor.
Format rounded_format();

// Whether the format kRoundedPairs can be used, by the processor's instruction or by its stand-in.
bool has_rounded_pairs();

// B as panels of kPanel columns, each row-major. The last is only as many vectors wide as it needs, filled with zeros.
struct Panels {
  float* data = nullptr;
  Index depth = 0, columns = 0;
  bool is_cold = false;  // One of many matrices that take turns, so that even a small one is not in the cache.
  Format format = Format::kFloat32;

  // In words of 32 bits. With 16-bit formats, an odd depth gets a row of zeros.
  static Index size(Index depth, Index columns, Format format = Format::kFloat32) {
    return (format == Format::kFloat32 ? depth : ceil_div(depth, 2)) * round_up(columns, vector_width);
  }
  Index width_at(Index column) const { return std::min(panel_width, round_up(columns - column, vector_width)); }
  float* at(Index row, Index column) const {
    const Index within = row * width_at(column);
    return data + (format == Format::kFloat32 ? column * depth + within : column * ceil_div(depth, 2) + within / 2);
  }
};

// Panels that own their memory.
struct Packed : Panels {
  Packed() = default;
  Packed(Index depth, Index columns, Format format = Format::kFloat32)
      : Panels{nullptr, depth, columns, false, format}, buffer(size(depth, columns, format)) {
    data = buffer.data();
  }

  Buffer buffer;
};

// Fill rows `first_row` onwards of the panel that starts at `column`, or of all panels. `factors` scale the columns.
// What the format cannot hold is rounded.
void pack_panel(const Matrix& b, const float* factors, const Panels& panels, Index first_row, Index column);
void pack(const Matrix& b, const float* factors, const Panels& panels);

// The same for a piece of B that starts at `first_row`, and at the panel of `first_column`. `factors` are the piece's.
void pack_piece(const Matrix& piece, const float* factors, const Panels& panels, Index first_row, Index first_column);

// A block of A. Each row is `runs` stretches of `length` elements that lie anywhere, as a convolution's window does.
// Run r of row i starts at starts[r * count + i].
struct Rows {
  const float* const* starts;
  Index count, runs, length;
};

// Columns `first` up to `last` of the product, where `first` starts a panel. `c` and `bias`, which may be null, point
// at column 0.
void multiply(const Rows& a, const Panels& b, Index first, Index last, const float* bias, float* c, Index c_stride);

// The same for at most kMostBlockRows evenly spaced rows.
void multiply(const float* a, Index a_stride, Index rows, const Panels& b, Index first, Index last, const float* bias,
              float* c, Index c_stride);

// How a product is divided into tasks that suit the caches and keep all threads busy.
class Tiling {
 public:
  struct Part {
    Index row, rows, first, last;
  };

  // `alike` is how many such products share the threads.
  Tiling(Index rows, Index depth, Index columns, Index alike = 1);

  // For a product that first gathers each block's rows, of `depth` words: that is worth doing for many columns at once.
  static Tiling of_gathered_rows(Index rows, Index depth, Index columns, Index alike);

  Index tasks() const { return down_ * across_; }
  double cycles() const { return cycles_; }
  Part part(Index task) const;

 private:
  void share(Index alike, Index tasks_each, bool rows_first);

  Index rows_, columns_, down_, across_;
  double cycles_;
};

}  // namespace graphrt
