// Describes which elements of a tensor a rank holds. A sharding is a rule, so any rank can compute
// any other rank's shard.
#pragma once

#include <array>
#include <optional>
#include <tuple>

#include "sync/tensor/tensor_view.h"

namespace weightsync::trainer_side {

constexpr int kMostAxes = 15;
constexpr int kStageAxis = kMostAxes;
/// A rank's position on each mesh axis along which tensors are sharded, then its pipeline stage.
using Positions = std::array<int32_t, kMostAxes + 1>;

/// Elements [first, first + count) of a tensor, in row-major order.
struct Range {
  int64_t first = 0;
  int64_t count = 0;

  int64_t end() const { return first + count; }
  bool contains(const Range& other) const {
    return other.count == 0 || (first <= other.first && other.end() <= end());
  }
  /// Returns the blocks of `unit` elements, such as rows, that the range touches.
  Range over(int64_t unit) const {
    return {first / unit, (end() + unit - 1) / unit - first / unit};
  }
  Range times(int64_t unit) const { return {first * unit, count * unit}; }
  bool operator==(const Range&) const = default;
};

/// A rectangular region of a tensor, with its offset and strides in the rank's local elements.
struct Box {
  Region region;
  int64_t local = 0;
  Shape strides;
};

/// The elements that a rank holds. With no boxes, the shard is the range. Otherwise it is the
/// boxes, and the range spans from their first element to their last.
struct Shard : Range {
  std::vector<Box> boxes;

  int64_t elements() const;
};

/// A shard that a rank states itself. It is the range, or else the box whose first and last
/// elements are those of the range. Ranks exchange it as bytes.
struct StatedShard : Range {
  int64_t is_box = 0;

  bool operator==(const StatedShard&) const = default;
  auto key() const { return std::tuple(first, count, is_box); }
  Region box_in(const Shape& shape) const;
};

/// Returns the stated shard for a box of the tensor `name`, which is a plain range if the box has
/// no gaps. Throws if the box does not fit `shape`.
StatedShard stated_box(const std::string& name, const Shape& shape, const Region& box);
Shard shard_of(const Shape& shape, const StatedShard& stated);
/// Splits a row-major range into rectangular boxes.
std::vector<Box> boxes_in(const Shape& shape, const Range& range);

/// A split of one dimension, like a DTensor's placement. The dimension is cut into `packs` packs,
/// and each pack into `parts` parts. The rank at position p on `axis` keeps part p of every pack.
struct Split {
  int axis = 0;
  int dimension = 0;
  int64_t packs = 1;
  int64_t parts = 1;
};

/// By default, the tensor starts at `offset` in a flat array, and the rank at position p on `axis`
/// holds the array's elements [p * chunk, (p + 1) * chunk). That describes FSDP1's flat parameters
/// and FSDP2's rows.
struct Sharding {
  int axis = 0;
  int64_t offset = 0;
  int64_t chunk = 0;  // 0: every rank holds the whole tensor
  /// If there are splits, they apply in order and replace the default rule.
  std::vector<Split> splits;
  /// Instead of any rule, each rank may state its own shard. GlobalModelCache gathers all
  /// ranks' shards into `by_rank`.
  std::optional<StatedShard> stated;
  std::vector<StatedShard> by_rank;
  /// If set, only the ranks of this pipeline stage hold any of the tensor.
  std::optional<int32_t> stage;

  /// Whether every rank of the tensor's stage holds all of it.
  bool replicated() const { return chunk == 0 && splits.empty() && !stated; }
  /// Whether any rank's shard may be other than a range.
  bool may_have_boxes() const;
  /// Returns the shard of a rank at these positions. For a stated shard, it returns this rank's.
  Shard held(const Shape& shape, const Positions& positions) const;
};

}  // namespace weightsync::trainer_side
