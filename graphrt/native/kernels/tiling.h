// How a product is divided into tasks that suit the caches and keep all threads busy.
#pragma once

#include "base/threads.h"
#include "kernels/gemm.h"

namespace graphrt {

constexpr Index kBlockColumns = 384;

class Tiling {
 public:
  struct Part {
    Index row, rows, first, last;
  };

  // `alike` is how many such products share the threads.
  Tiling(Index rows, Index depth, Index columns, Index alike = 1, Format format = Format::kFloat32);

  // For a product that first gathers each block's rows, of `depth` words: that is worth doing for many columns at once.
  static Tiling of_gathered_rows(Index rows, Index depth, Index columns, Index alike, Index tile_rows);

  // `visit(product, part)` on all threads, for each part of each of the products. Those that lie side by side, as
  // groups of channels do, take turns on each part.
  template <class Visit>
  void each_part(const Visit& visit, bool side_by_side = true) const {
    share_out(tasks() * alike_ * pieces(), cycles_ * alike_, [&](Claims& claims) {
      while (const Range taken = claims.take(pieces())) {
        const Index task = taken.first / pieces(), start = task * pieces();
        const Part some =
            piece_of(part(side_by_side ? task / alike_ : task % tasks()), taken.first - start, taken.last - start);
        if (some.rows > 0 && some.first < some.last) visit(side_by_side ? task % alike_ : task / tasks(), some);
      }
    });
  }

 private:
  Tiling() = default;
  Index tasks() const { return down_ * across_; }
  // The last tasks of a job are done in pieces. Those are whole tiles, so no sum depends on who took what. A few rows
  // have kernels for which that does not hold.
  Index pieces() const { return rows_ > kTileRows ? 4 : 1; }
  Part part(Index task) const;
  Part piece_of(Part whole, Index first, Index last) const;
  void cut(Index block_rows, Index block_columns);
  void share(Index tasks_each, bool rows_first);

  Index rows_, columns_, alike_, tile_rows_, down_, across_;
  double cycles_;
  bool by_rows_;
};

}  // namespace graphrt
