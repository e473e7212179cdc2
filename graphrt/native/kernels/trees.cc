#include "kernels/trees.h"

#include <bit>
#include <set>

#include "base/memory.h"
#include "base/simd.h"
#include "base/threads.h"

namespace graphrt {
namespace {

constexpr Index kWalkers = 8;           // Walks that go in lockstep, so that each one's loads hide the others'.
constexpr Index kMostRows = 1024;       // Of a block, which passes through one tree before it meets the next.
constexpr Index kBlockBytes = 1 << 18;  // Of its keys.
constexpr size_t kMostNodes = 1 << 24;  // With the leaves and the added ones, their offsets fit 32 bits.
constexpr double kCyclesPerWalk = 30;

// A sweep tries every node of a tree on vectors of rows. Up to some size, that is quicker than walking to the leaves.
template <class Real>
constexpr Index kSweepLanes = std::min<Index>(kLanes * 4 / sizeof(Real), kWalkers);
constexpr Index kSweepVectors = 4, kMostSweptPerLane = 12;

template <class Item>
bool all_within(std::span<const Item> items, Index low, Index end) {
  return std::all_of(items.begin(), items.end(), [&](Index item) { return low <= item && item < end; });
}

}  // namespace

template <class Real>
bool ForestTables<Real>::is_sound() const {
  const size_t nodes = features.size(), count = columns.size();
  if (nodes > kMostNodes || !count || count > 2 * kMostNodes || leaves.size() < count || leaves.size() % count)
    return false;
  if (tests.size() != nodes || thresholds.size() != nodes || missing.size() != nodes || children.size() != 2 * nodes)
    return false;
  for (size_t i = 0; i < children.size(); i++) {
    if (children[i] >= 0 && static_cast<size_t>(children[i]) <= i / 2) return false;
  }
  const Index width = leaves.size() / count, last_leaf = -static_cast<Index>(count);
  return targets >= width && targets <= INT32_MAX && all_within(columns, 0, targets - width + 1) &&
         all_within(roots, last_leaf, nodes) && all_within(children, last_leaf, nodes) &&
         all_within(features, 0, INT32_MAX) && all_within(tests, 0, static_cast<Index>(Test::kUnequal) + 1);
}

// NaN is 0, and no number is 1 or the highest key.
template <class Real>
INLINE auto Forest<Real>::key_of(Real value) -> Key {
  constexpr Key kSign = Key{1} << (8 * sizeof(Key) - 1);
  const Key bits = std::bit_cast<Key>(value), magnitude = bits & ~kSign, flip = Key{0} - (bits >= kSign);
  return magnitude > std::bit_cast<Key>(Real{kInfinity}) ? 0 : kSign + ((magnitude ^ flip) - flip);
}

// It leaves out the NaN that may pass a test for equality, which is on no arc with the threshold.
template <class Real>
auto Forest<Real>::arc_of(Test test, Real threshold, bool missing) -> Node {
  const Key key = key_of(threshold), lowest = missing ? 0 : 1, highest = missing ? 0 : ~Key{0};
  const auto arc = [](Key first, Key last) { return Node{first, last - first, 0, {}}; };
  if (!key) return test == Test::kUnequal ? arc(0, ~Key{0}) : arc(lowest, lowest);
  switch (test) {
    case Test::kAtMost:
      return arc(lowest, key);
    case Test::kBelow:
      return arc(lowest, key - 1);
    case Test::kAtLeast:
      return arc(key, highest);
    case Test::kAbove:
      return arc(key + 1, highest);
    case Test::kEqual:
      return arc(key, key);
    default:
      return arc(key + 1, key - 1);
  }
}

template <class Real>
Forest<Real>::Forest(const ForestTables<Real>& tables, Aggregate aggregate)
    : used_(tables.features.begin(), tables.features.end()),
      leaf_count_(tables.columns.size()),
      width_(tables.leaves.size() / leaf_count_),
      targets_(tables.targets),
      aggregate_(aggregate) {
  std::sort(used_.begin(), used_.end());
  used_.erase(std::unique(used_.begin(), used_.end()), used_.end());
  used_.shrink_to_fit();
  for (int32_t root : tables.roots) roots_.push_back(offset_of(root));
  if (width_ > 1) {
    leaves_.assign(tables.leaves.begin(), tables.leaves.end());
    columns_.assign(tables.columns.begin(), tables.columns.end());
  }
  nodes_.resize(leaf_count_ + tables.features.size());
  for (int32_t leaf = 0; leaf < leaf_count_; leaf++) {
    const Key start = width_ > 1 ? leaf : tables.columns[leaf], value = std::bit_cast<Key>(tables.leaves[leaf]);
    nodes_[leaf_count_ + ~leaf] = {start, value, 0, {offset_of(~leaf), offset_of(~leaf)}};
  }
  for (size_t i = 0; i < tables.features.size(); i++) {
    Node node = arc_of(Test{tables.tests[i]}, tables.thresholds[i], tables.missing[i]);
    node.feature = (std::lower_bound(used_.begin(), used_.end(), tables.features[i]) - used_.begin()) * kWalkers;
    for (int side : {0, 1}) node.next[side] = offset_of(tables.children[2 * i + side]);
    if (Test{tables.tests[i]} == Test::kEqual && tables.missing[i]) {  // One more node asks for NaN.
      nodes_.push_back({0, 0, node.feature, {node.next[0], node.next[1]}});
      node.next[1] = offset_of(nodes_.size() - 1 - leaf_count_);
    }
    nodes_[leaf_count_ + i] = node;
  }
  size_t listed = 0;  // Trees may share their nodes, and must not multiply them.
  for (int32_t root : roots_) {
    orders_.push_back(listed < 2 * nodes_.size() ? sweep_order(root) : std::vector<int32_t>());
    listed += orders_.back().size();
  }
}

template <class Real>
INLINE auto Forest<Real>::node_at(Index offset) const -> const Node& {
  return *reinterpret_cast<const Node*>(reinterpret_cast<const char*>(nodes_.data() + leaf_count_) + offset);
}

// The nodes below `root`, in an order that holds every path. It is empty if there are too many.
template <class Real>
std::vector<int32_t> Forest<Real>::sweep_order(int32_t root) const {
  std::vector<int32_t> order;
  for (std::set<int32_t> waiting{root}; !waiting.empty();) {
    const int32_t at = waiting.extract(waiting.begin()).value();
    if (at < 0) continue;
    if (std::ssize(order) == kMostSweptPerLane * kSweepLanes<Real>) return {};
    order.push_back(at);
    for (int32_t next : node_at(at).next) waiting.insert(next);
  }
  return order;
}

// The keys lie as [groups, used features, kWalkers].
template <class Real>
void Forest<Real>::read_keys(const Tensor& x, Index first, Index rows, Key* keys) const {
  const Index used = used_.size();
  for (Index i = 0; i < rows; i++) {
    const Real* row = reinterpret_cast<const Real*>(x.data) + (first + i) * x.strides[0];
    Key* to = keys + i / kWalkers * used * kWalkers + i % kWalkers;
    for (Index j = 0; j < used; j++) to[j * kWalkers] = key_of(row[used_[j] * x.strides[1]]);
  }
}

// Move each of the walkers `at` down to its leaf. Their keys are `kStride` apart.
template <class Real>
template <int kStride>
INLINE void Forest<Real>::walk(const Key* keys, Index* at) const {
  for (;;) {
    Index all = -1;
    UNROLL
    for (int i = 0; i < kWalkers; i++) all &= at[i];
    if (all < 0) return;
    UNROLL
    for (int i = 0; i < kWalkers; i++) {
      const Node& node = node_at(at[i]);
      at[i] = node.next[(keys + i * kStride)[node.feature] - node.start > node.length];
    }
  }
}

// The leaves that `kSweepVectors` vectors of rows reach. Each node moves on the rows that stand at it.
template <class Real>
INLINE void Forest<Real>::sweep(const Key* keys, std::span<const int32_t> order, Key* reached) const {
  constexpr Index kWidth = kSweepLanes<Real>;
  constexpr Key kSign = Key{1} << (8 * sizeof(Key) - 1);  // With it added, a signed comparison is an unsigned one.
  typedef Key Keys __attribute__((vector_size(kWidth * sizeof(Key))));
  typedef std::make_signed_t<Key> Signed __attribute__((vector_size(sizeof(Keys))));
  const auto all = [](Key key) { return reinterpret_cast<Signed>(Keys{} + key); };
  const Index used = used_.size();
  Signed at[kSweepVectors];
  UNROLL
  for (Signed& places : at) places = all(order[0]);
  for (int32_t offset : order) {
    const Node& node = node_at(offset);
    const Signed here = all(offset), length = all(node.length + kSign);
    const Signed passed = all(node.next[0]), failed = all(node.next[1]);
    UNROLL
    for (Index i = 0; i < kSweepVectors; i++) {
      Keys found;
      const Index row = i * kWidth, lane = row % kWalkers;
      std::memcpy(&found, keys + (row - lane) * used + lane + node.feature, sizeof found);
      const Signed next = reinterpret_cast<Signed>(found - (node.start + kSign)) > length ? failed : passed;
      at[i] = at[i] == here ? next : at[i];
    }
  }
  std::memcpy(reached, at, sizeof at);
}

template <class Real>
template <class Combine>
INLINE void Forest<Real>::add_leaf(Index at, Real* totals, Combine combine) const {
  const Node& leaf = node_at(at);
  if (width_ == 1) {
    totals[leaf.start] = combine(totals[leaf.start], std::bit_cast<Real>(leaf.length));
    return;
  }
  const Real* values = &leaves_[leaf.start * width_];
  if (width_ < targets_) totals += columns_[leaf.start];
  for (Index i = 0, width = width_; i < width; i++) totals[i] = combine(totals[i], values[i]);
}

// Groups of rows sweep or walk one tree together. The few rows that are left each walk several trees at once.
template <class Real>
template <class Combine>
void Forest<Real>::add_trees(const Key* keys, Index rows, Real* y, Combine combine) const {
  const Index used = used_.size(), grouped = rows / kWalkers * kWalkers;
  constexpr Index kSwept = kSweepVectors * kSweepLanes<Real>;
  for (Index tree = 0; grouped && tree < trees(); tree++) {
    Index row = 0;
    for (; !orders_[tree].empty() && row + kSwept <= rows; row += kSwept) {
      Key reached[kSwept];
      sweep(keys + row * used, orders_[tree], reached);
      for (Index i = 0; i < kSwept; i++) add_leaf(static_cast<int32_t>(reached[i]), y + (row + i) * targets_, combine);
    }
    for (; row < grouped; row += kWalkers) {
      Index at[kWalkers];
      UNROLL
      for (Index& place : at) place = roots_[tree];
      walk<1>(keys + row * used, at);
      UNROLL
      for (int i = 0; i < kWalkers; i++) add_leaf(at[i], y + (row + i) * targets_, combine);
    }
  }
  for (Index tree = 0; tree < trees(); tree += kWalkers) {
    for (Index row = grouped; row < rows; row++) {
      Index at[kWalkers];
      UNROLL
      for (int i = 0; i < kWalkers; i++) at[i] = roots_[std::min(tree + i, trees() - 1)];
      walk<0>(keys + grouped * used + row - grouped, at);
      UNROLL
      for (int i = 0; i < kWalkers; i++) {
        if (tree + i < trees()) add_leaf(at[i], y + row * targets_, combine);
      }
    }
  }
}

template <class Real>
void Forest<Real>::predict(const Tensor& x, Real* y) const {
  const Index rows = x.shape[0], used = used_.size();
  const Index fitting = std::clamp<Index>(kBlockBytes / sizeof(Key) / (used + targets_), 1, kMostRows);
  const Index blocks = round_up(ceil_div(rows, fitting), thread_count());
  const Index block = round_up(ceil_div(rows, blocks), kWalkers);
  parallel_for(ceil_div(rows, block), kCyclesPerWalk * rows * trees(), [&](Index index) {
    thread_local Scratch<Key> scratch;
    const Index first = index * block, count = std::min(block, rows - first);
    Key* keys = scratch.reserve(round_up(count, kWalkers) * used + 1);
    Real* totals = y + first * targets_;
    read_keys(x, first, count, keys);
    const auto add_all = [&](Real neutral, auto combine) {
      std::fill_n(totals, count * targets_, neutral);
      add_trees(keys, count, totals, combine);
    };
    if (aggregate_ == Aggregate::kSum) add_all(0, [](Real a, Real b) { return a + b; });
    if (aggregate_ == Aggregate::kMin) add_all(kInfinity, [](Real a, Real b) { return b < a || b != b ? b : a; });
    if (aggregate_ == Aggregate::kMax) add_all(-kInfinity, [](Real a, Real b) { return b > a || b != b ? b : a; });
  });
}

template struct ForestTables<float>;
template struct ForestTables<double>;
template class Forest<float>;
template class Forest<double>;

}  // namespace graphrt
