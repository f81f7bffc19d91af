#include "trainer_side/model/sharding.h"

#include <algorithm>
#include <utility>

namespace weightsync::trainer_side {
namespace {

// Indices along one dimension, in the order in which a rank holds them.
using Runs = std::vector<Range>;

int64_t length_of(const Runs& runs) {
  int64_t length = 0;
  for (const Range& run : runs) length += run.count;
  return length;
}

// Appends to `kept` chunk number `index` of `parts`, as torch.chunk would split `runs`.
void keep_chunk(const Runs& runs, int64_t parts, int64_t index, Runs& kept) {
  const int64_t size = (length_of(runs) + parts - 1) / parts;
  int64_t start = index * size;  // from the beginning of each run
  for (const Range& run : runs) {
    const int64_t first = std::clamp<int64_t>(start, 0, run.count);
    const int64_t count = std::clamp<int64_t>(start + size, 0, run.count) - first;
    start -= run.count;
    if (count == 0) continue;
    if (kept.empty() || kept.back().end() != run.first + first) kept.push_back({run.first + first});
    kept.back().count += count;
  }
}

std::vector<Box> boxes_of(const std::vector<Runs>& dimensions) {
  Shape local_shape;
  for (const Runs& runs : dimensions) local_shape.push_back(length_of(runs));
  std::vector<Box> boxes{{.strides = strides_of(local_shape)}};
  for (size_t d = 0; d < dimensions.size(); ++d) {
    for (Box outer : std::exchange(boxes, {})) {
      for (const Range& run : dimensions[d]) {
        Region& region = boxes.emplace_back(outer).region;
        region.offsets.push_back(run.first);
        region.extents.push_back(run.count);
        outer.local += run.count * outer.strides[d];
      }
    }
  }
  return boxes;
}

Shard shard_of(const Shape& shape, const std::vector<Split>& splits, const Positions& positions) {
  if (element_count(shape) == 0) return {};
  std::vector<Runs> dimensions;
  for (const int64_t extent : shape) dimensions.push_back({{0, extent}});
  for (const auto& [axis, dimension, packs, parts] : splits) {
    const Runs before = std::exchange(dimensions[dimension], {});
    for (int64_t i = 0; i < packs; ++i) {
      Runs pack;
      keep_chunk(before, packs, i, pack);
      keep_chunk(pack, parts, positions[axis], dimensions[dimension]);
    }
  }
  Shard shard{{}, boxes_of(dimensions)};
  if (shard.boxes.empty()) return shard;
  int64_t last = 0;
  for (size_t d = 0; d < shape.size(); ++d) {
    shard.first = shard.first * shape[d] + dimensions[d].front().first;
    last = last * shape[d] + dimensions[d].back().end() - 1;
  }
  shard.count = last + 1 - shard.first;
  if (shard.elements() == shard.count) shard.boxes.clear();
  return shard;
}

}  // namespace

int64_t Shard::elements() const {
  int64_t total = boxes.empty() ? count : 0;
  for (const Box& box : boxes) total += element_count(box.region.extents);
  return total;
}

Shard Sharding::held(const Shape& shape, const Positions& positions) const {
  if (stated) return {*stated};
  if (stage && *stage != positions[kStageAxis]) return {};
  if (!splits.empty()) return shard_of(shape, splits, positions);
  const int64_t count = element_count(shape);
  if (replicated()) return {{0, count}};
  const int64_t start = positions[axis] * chunk - offset;
  const int64_t first = std::clamp<int64_t>(start, 0, count);
  return {{first, std::clamp<int64_t>(start + chunk, 0, count) - first}};
}

}  // namespace weightsync::trainer_side
