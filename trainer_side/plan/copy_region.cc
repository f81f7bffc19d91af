#include "trainer_side/plan/copy_region.h"

#include <algorithm>

namespace weightsync::trainer_side {
namespace {

// An index, or a stride, in three arrays: the model's whole tensor, the rank's local elements, and
// the version's tensor.
struct Triple {
  int64_t source = 0;
  int64_t local = 0;
  int64_t target = 0;

  Triple times(int64_t n) const { return {source * n, local * n, target * n}; }
  Triple operator+(const Triple& other) const {
    return {source + other.source, local + other.local, target + other.target};
  }
  bool operator==(const Triple&) const = default;
};

struct Dimension {
  int64_t extent = 1;
  Triple step{1, 1, 1};
};

// Appends `region`, or extends the last region if both are flat and adjacent.
void add(const CopyRegion& region, std::vector<CopyRegion>& regions) {
  if (!regions.empty() && region.is_flat() && regions.back().is_flat()) {
    CopyRegion& last = regions.back();
    const int64_t n = last.output.length;
    if (Triple{last.source.first + n, last.local.first + n, last.output.first + n} ==
        Triple{region.source.first, region.local.first, region.output.first}) {
      last.output.length += region.output.length;
      return;
    }
  }
  regions.push_back(region);
}

// Adds the regions of an N-dimensional box. A region covers two dimensions, so there is one region
// for each index in the other dimensions.
void add_all(const Triple& origin, std::vector<Dimension> outer, size_t target,
             std::vector<CopyRegion>& regions) {
  const auto take = [&](bool is_there, std::vector<Dimension>::iterator at) {
    if (!is_there) return Dimension();
    const Dimension taken = *at;
    outer.erase(at);
    return taken;
  };
  const bool has_columns = !outer.empty() && outer.back().step.source == 1;
  const Dimension columns = take(has_columns, outer.end() - (has_columns ? 1 : 0));
  const bool transposed = columns.step.target != 1;
  const auto found =
      transposed ? std::ranges::find_if(
                       outer, [](const Dimension& dimension) { return dimension.step.target == 1; })
                 : std::ranges::max_element(outer, {}, &Dimension::extent);
  const Dimension rows = take(found != outer.end(), found);
  const auto& [lines, along] = transposed ? std::tie(columns, rows) : std::tie(rows, columns);

  int64_t count = 1;
  for (const Dimension& dimension : outer) count *= dimension.extent;
  for (int64_t i = 0; i < count; ++i) {
    Triple at = origin;
    int64_t rest = i;
    for (size_t d = outer.size(); d-- > 0; rest /= outer[d].extent)
      at = at + outer[d].step.times(rest % outer[d].extent);
    add({{target, at.target, lines.extent, along.extent, lines.step.target},
         {at.source, rows.step.source},
         {at.local, rows.step.local},
         transposed},
        regions);
  }
}

// Adds the regions for the intersection of a shard's box and a move's box. Dimensions that are
// contiguous in all three arrays are fused first.
void add_overlap(const Shape& strides, const Box& box, const Move& move, size_t target,
                 std::vector<CopyRegion>& regions) {
  Triple origin{0, box.local, move.origin};
  std::vector<Dimension> dimensions;
  for (size_t d = 0; d < strides.size(); ++d) {
    const int64_t first = std::max(box.region.offsets[d], move.box.offsets[d]);
    const int64_t extent = std::min(box.region.offsets[d] + box.region.extents[d],
                                    move.box.offsets[d] + move.box.extents[d]) -
                           first;
    if (extent <= 0) return;
    const Triple step{strides[d], box.strides[d], move.strides[d]};
    origin = origin + Triple{first * step.source, (first - box.region.offsets[d]) * step.local,
                             (first - move.box.offsets[d]) * step.target};
    if (extent == 1) continue;
    if (!dimensions.empty() && dimensions.back().step == step.times(extent)) {
      dimensions.back() = {dimensions.back().extent * extent, step};
    } else {
      dimensions.push_back({extent, step});
    }
  }
  add_all(origin, std::move(dimensions), target, regions);
}

}  // namespace

CopyRegion CopyRegion::part(const Range& rows, const Range& columns, int64_t size) const {
  const auto& [lines, along] = transposed ? std::tie(columns, rows) : std::tie(rows, columns);
  CopyRegion part = *this;
  part.output.first += lines.first * output.pitch + along.first;
  part.output.at += (lines.first * output.at_pitch + along.first) * size;
  part.output.lines = lines.count;
  part.output.length = along.count;
  part.source.first += rows.first * source.pitch + columns.first;
  part.local.first += rows.first * local.pitch + columns.first;
  return part;
}

std::vector<CopyRegion> regions_of(const Shape& shape, const Shard& shard, const Move* move,
                                   size_t target) {
  if (shard.count == 0) return {};
  if (move == nullptr && shard.boxes.empty())
    return {{.output = {target, shard.first, 1, shard.count}, .source = {shard.first}}};
  const Move in_place{.box = whole_of(shape), .strides = strides_of(shape)};
  std::vector<CopyRegion> regions;
  for (const Box& box : shard.boxes.empty() ? boxes_in(shape, shard) : shard.boxes)
    add_overlap(in_place.strides, box, move != nullptr ? *move : in_place, target, regions);
  return regions;
}

bool keeps_order(const Shape& shape, const Move& move) {
  const std::vector<CopyRegion> regions = regions_of(shape, {{0, element_count(shape)}}, &move);
  return regions.size() == 1 && regions.front().is_flat();
}

}  // namespace weightsync::trainer_side
