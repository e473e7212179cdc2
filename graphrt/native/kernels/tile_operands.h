// What the micro-kernels of the matrix product are given.
#pragma once

#include "kernels/finish.h"

namespace graphrt {

// Where one tile's operands and sums lie; or, as counts, how far on those of the next one do.
template <template <class> class At>
struct TilePlace {
  At<const float* const> starts;
  At<const float> b;
  At<const float> initial;  // The bias, or the sums so far.
  At<const char> residual;
  At<float> c;
  At<uint16_t> rounded;
};
template <class T>
using Pointer = T*;
template <class>
using Count = Index;

// Tiles of one shape, down a panel or along a few rows.
struct Tile {
  TilePlace<Pointer> at;
  TilePlace<Count> step;
  Index count;
  Index pitch, runs;     // As in Rows, where the pitch is the count.
  Index begin, end;      // The part of each run that is summed.
  const float* factors;  // As in Panels.
  float* kept;           // Where a keeping tile leaves the weights that it has widened.
  Index initial_stride, c_stride;
  Index last_lanes;  // Of the last vector.
  Finish finish;
  uintptr_t ahead;  // What is read next is fetched meanwhile, a step for each term.
  Index ahead_step;
};

}  // namespace graphrt
