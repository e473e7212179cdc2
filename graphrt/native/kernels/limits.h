// What this machine can do at best, for the benchmark to compare with.
#pragma once

namespace graphrt {

// The GFLOP/s of all threads on nothing but multiply-adds.
double measure_peak();

// The GB/s at which all threads read memory that no cache holds.
double measure_bandwidth();

}  // namespace graphrt
