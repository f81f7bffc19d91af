// Which elements of a tensor a rank holds. These are rules, so any rank can work out any other's.
#pragma once

#include <array>
#include <optional>

#include "sync/tensor/tensor_view.h"

namespace weightsync::trainer_side {

constexpr int kMostAxes = 15;
constexpr int kStageAxis = kMostAxes;
/// A rank's position on each axis along which tensors are sharded, and then its stage.
using Positions = std::array<int32_t, kMostAxes + 1>;

/// Elements [first, first + count) of a tensor, in row-major order.
struct Range {
  int64_t first = 0;
  int64_t count = 0;

  int64_t end() const { return first + count; }
  bool contains(const Range& other) const {
    return other.count == 0 || (first <= other.first && other.end() <= end());
  }
  /// The runs of `unit` elements that it touches, such as rows.
  Range over(int64_t unit) const {
    return {first / unit, (end() + unit - 1) / unit - first / unit};
  }
  Range times(int64_t unit) const { return {first * unit, count * unit}; }
  bool operator==(const Range&) const = default;
};

/// A region of a tensor, and where it lies among the elements that a rank holds.
struct Box {
  Region region;
  int64_t local = 0;
  Shape strides;
};

/// What a rank holds: a range, or else boxes, from whose first to whose last element the range
/// runs.
struct Shard : Range {
  std::vector<Box> boxes;

  int64_t elements() const;
};

/// As a DTensor's placement. The dimension is cut into `packs`, and each of those into `parts`, of
/// which position p on `axis` keeps number p.
struct Split {
  int axis = 0;
  int dimension = 0;
  int64_t packs = 1;
  int64_t parts = 1;
};

/// The tensor lies from `offset` in a flat array, and position p on `axis` holds the array's
/// elements [p * chunk, (p + 1) * chunk). That describes FSDP1's flat parameters and FSDP2's rows.
struct Sharding {
  int axis = 0;
  int64_t offset = 0;
  int64_t chunk = 0;  // 0: every rank holds the whole tensor
  /// In place of that rule, these apply in turn.
  std::vector<Split> splits;
  /// Or each rank may state its own range. The roll call gathers them.
  std::optional<Range> stated;
  std::vector<Range> by_rank;
  /// If it is set, only the ranks of this stage hold any of it.
  std::optional<int32_t> stage;

  /// Within its stage.
  bool replicated() const { return chunk == 0 && splits.empty() && !stated; }
  /// By a rank at these positions, or if it is stated, by this one.
  Shard held(const Shape& shape, const Positions& positions) const;
};

}  // namespace weightsync::trainer_side
