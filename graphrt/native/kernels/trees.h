// Ensembles of decision trees, for float or double.
#pragma once

#include <span>
#include <type_traits>
#include <vector>

#include "base/tensor.h"

namespace graphrt {

enum class Test : uint8_t { kAtMost, kBelow, kAtLeast, kAbove, kEqual, kUnequal };
enum class Aggregate { kSum, kMin, kMax };

// A place is a node's index, or ~index for a leaf.
template <class Real>
struct ForestTables {
  std::span<const int32_t> roots, features;
  std::span<const uint8_t> tests;
  std::span<const Real> thresholds;
  std::span<const uint8_t> missing;   // Whether NaN passes the test.
  std::span<const int32_t> children;  // Two places a node: for rows that pass, and that fail.
  std::span<const Real> leaves;       // Equally many values a leaf,
  std::span<const int32_t> columns;   // for the targets from this one on.
  Index targets;

  // Whether the sizes agree, every index is in range, and children come after their parents, so that all walks end.
  bool is_sound() const;
};

template <class Real>
class Forest {
 public:
  Forest(const ForestTables<Real>& sound, Aggregate aggregate);

  Index features() const { return used_.empty() ? 0 : used_.back() + Index{1}; }
  Index targets() const { return targets_; }
  Index trees() const { return roots_.size(); }

  // `x` is [rows, at least `features()`], and `y` a dense [rows, `targets()`]. Leaves are combined in the order of
  // their trees, so a row's result does not depend on the other rows, or on the threads.
  void predict(const Tensor& x, Real* y) const;

 private:
  // Numbers are compared as integers of the same order, on a circle that NaN closes. Every test then asks whether a
  // key lies on one arc, which takes no branch.
  using Key = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
  struct Node {
    Key start, length;  // The arc. A leaf has its column and value here, or its index if it has several values.
    int32_t feature;    // Where its keys are in a group of rows.
    int32_t next[2];    // In bytes from the first node. Leaves lie before that, and lead to themselves.
  };

  static Key key_of(Real value);
  static Node arc_of(Test test, Real threshold, bool missing);
  static int32_t offset_of(int32_t place) { return place * static_cast<int32_t>(sizeof(Node)); }
  const Node& node_at(Index offset) const;

  std::vector<int32_t> sweep_order(int32_t root) const;

  void read_keys(const Tensor& x, Index first, Index rows, Key* keys) const;
  template <int kStride>
  void walk(const Key* keys, Index* at) const;
  void sweep(const Key* keys, std::span<const int32_t> order, Key* reached) const;
  template <class Combine>
  void add_leaf(Index at, Real* totals, Combine combine) const;
  template <class Combine>
  void add_trees(const Key* keys, Index rows, Real* y, Combine combine) const;

  std::vector<Node> nodes_;
  std::vector<int32_t> roots_, used_, columns_;
  std::vector<std::vector<int32_t>> orders_;  // Of each tree that is small enough to be swept. The others' are empty.
  std::vector<Real> leaves_;
  Index leaf_count_, width_, targets_;
  Aggregate aggregate_;
};

}  // namespace graphrt
