#include "trainer_side/model/sharding.h"

#include <algorithm>
#include <utility>

#include "sync/base/error.h"
#include "sync/tensor/region_map.h"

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

Shard split_shard(const Shape& shape, const std::vector<Split>& splits,
                  const Positions& positions) {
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

std::vector<Box> boxes_in(const Shape& shape, const Range& range) {
  const Shape strides = strides_of(shape);
  std::vector<Box> boxes;
  for (int64_t at = range.first; at < range.end();) {
    Region region = whole_of(shape);
    for (size_t d = 0; d < shape.size(); ++d) {
      region.offsets[d] = at / strides[d] % shape[d];
      const int64_t steps = at % strides[d] == 0 ? (range.end() - at) / strides[d] : 0;
      region.extents[d] = std::clamp<int64_t>(steps, 1, shape[d] - region.offsets[d]);
      if (steps > 0) break;
    }
    boxes.push_back({region, at - range.first, strides});
    at += element_count(region.extents);
  }
  return boxes;
}

Region StatedShard::box_in(const Shape& shape) const {
  const Shape strides = strides_of(shape);
  Region box;
  for (size_t d = 0; d < shape.size(); ++d) {
    box.offsets.push_back(first / strides[d] % shape[d]);
    box.extents.push_back((end() - 1) / strides[d] % shape[d] + 1 - box.offsets[d]);
  }
  return box;
}

StatedShard stated_box(const std::string& name, const Shape& shape, const Region& box) {
  const int64_t count = element_count(box.extents);
  if (count == 0) return {};
  if (!fits(box, shape)) {
    throw Error(Error::kMismatch,
                cat("the shard ", to_string(box.extents), " at ", to_string(box.offsets),
                    " does not fit ", name, " ", to_string(shape)));
  }
  int64_t first = 0;
  int64_t last = 0;
  for (size_t d = 0; d < shape.size(); ++d) {
    first = first * shape[d] + box.offsets[d];
    last = last * shape[d] + box.offsets[d] + box.extents[d] - 1;
  }
  return {{first, last + 1 - first}, last + 1 - first == count ? 0 : 1};
}

Shard shard_of(const Shape& shape, const StatedShard& stated) {
  Shard shard{{stated.first, stated.count}};
  if (stated.is_box == 0) return shard;
  const Region box = stated.box_in(shape);
  shard.boxes = {{box, 0, strides_of(box.extents)}};
  return shard;
}

bool Sharding::may_have_boxes() const {
  return !splits.empty() ||
         std::ranges::any_of(by_rank, [](const StatedShard& shard) { return shard.is_box != 0; });
}

int64_t Shard::elements() const {
  int64_t total = boxes.empty() ? count : 0;
  for (const Box& box : boxes) total += element_count(box.region.extents);
  return total;
}

Shard Sharding::held(const Shape& shape, const Positions& positions) const {
  if (stated) return shard_of(shape, *stated);
  if (stage && *stage != positions[kStageAxis]) return {};
  if (!splits.empty()) return split_shard(shape, splits, positions);
  const int64_t count = element_count(shape);
  if (replicated()) return {{0, count}};
  const int64_t start = positions[axis] * chunk - offset;
  const int64_t first = std::clamp<int64_t>(start, 0, count);
  return {{first, std::clamp<int64_t>(start + chunk, 0, count) - first}};
}

}  // namespace weightsync::trainer_side
