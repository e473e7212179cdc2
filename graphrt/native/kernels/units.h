// What multiplies operands of 8 and 16 bits on this processor.
#pragma once

namespace graphrt {

enum class Unit {
  kVectors,  // Nothing that is faster for bfloat16 than float32 is.
  kDots,     // A dot product of bfloat16 pairs, in vector registers.
  kTiles,    // Intel's matrix unit, AMX, for bfloat16 and for int8.
};

// The fastest that the processor has, and that gave the plain kernels' results when it was first asked for.
Unit unit();

// For tests: pack weights for this unit from now on. False if the build has neither its instructions nor a stand-in.
bool use_unit(Unit unit);

}  // namespace graphrt
