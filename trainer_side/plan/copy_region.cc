#include "trainer_side/plan/copy_region.h"

#include <algorithm>

namespace weightsync::trainer_side {
namespace {

// A place, or a step, in each of the three numberings.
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

void add(const CopyRegion& patch, std::vector<CopyRegion>& patches) {
  if (!patches.empty() && patch.is_flat() && patches.back().is_flat()) {
    CopyRegion& last = patches.back();
    const int64_t n = last.piece.length;
    if (Triple{last.source.first + n, last.local.first + n, last.piece.first + n} ==
        Triple{patch.source.first, patch.local.first, patch.piece.first}) {
      last.piece.length += patch.piece.length;
      return;
    }
  }
  patches.push_back(patch);
}

// Two dimensions make a patch, and each index in the others one more.
void add_all(const Triple& origin, std::vector<Dimension> outer, size_t target,
             std::vector<CopyRegion>& patches) {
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
        patches);
  }
}

void add_overlap(const Shape& strides, const Box& box, const Move& move, size_t target,
                 std::vector<CopyRegion>& patches) {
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
  add_all(origin, std::move(dimensions), target, patches);
}

}  // namespace

CopyRegion CopyRegion::part(const Range& rows, const Range& columns, int64_t size) const {
  const auto& [lines, along] = transposed ? std::tie(columns, rows) : std::tie(rows, columns);
  CopyRegion part = *this;
  part.piece.first += lines.first * piece.pitch + along.first;
  part.piece.at += (lines.first * piece.at_pitch + along.first) * size;
  part.piece.lines = lines.count;
  part.piece.length = along.count;
  part.source.first += rows.first * source.pitch + columns.first;
  part.local.first += rows.first * local.pitch + columns.first;
  return part;
}

std::vector<CopyRegion> patches_of(const Shape& shape, const Shard& share, const Move* move,
                                   size_t target) {
  if (share.count == 0) return {};
  if (move == nullptr && share.boxes.empty())
    return {{.piece = {target, share.first, 1, share.count}, .source = {share.first}}};
  const Move in_place{.box = whole_of(shape), .strides = strides_of(shape)};
  std::vector<CopyRegion> patches;
  for (const Box& box : share.boxes.empty() ? boxes_in(shape, share) : share.boxes)
    add_overlap(in_place.strides, box, move != nullptr ? *move : in_place, target, patches);
  return patches;
}

bool keeps_order(const Shape& shape, const Move& move) {
  const std::vector<CopyRegion> patches = patches_of(shape, {{0, element_count(shape)}}, &move);
  return patches.size() == 1 && patches.front().is_flat();
}

}  // namespace weightsync::trainer_side
