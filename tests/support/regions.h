// Random regions for property tests, and a slow, simple way to list their elements.
#pragma once

#include "sync/tensor/tensor_view.h"
#include "tests/support/chance.h"

namespace weightsync {

/// The index in the tensor of each of the region's elements.
inline std::vector<int64_t> indices_of(const Region& region, const Shape& shape) {
  std::vector<int64_t> indices;
  for (int64_t index = 0; index < element_count(shape); ++index) {
    bool is_inside = true;
    int64_t rest = index;
    for (size_t d = shape.size(); d-- > 0; rest /= shape[d]) {
      const int64_t position = rest % shape[d] - region.offsets[d];
      is_inside = is_inside && position >= 0 && position < region.extents[d];
    }
    if (is_inside) indices.push_back(index);
  }
  return indices;
}

/// Cuts the tensor into `count` boxes, of which some may be empty.
inline std::vector<Region> any_tiling(const Shape& shape, int64_t count, Chance& chance) {
  std::vector<Region> boxes{whole_of(shape)};
  while (std::ssize(boxes) < count) {
    Region& box = boxes[chance.between(0, std::ssize(boxes) - 1)];
    const int64_t d = chance.between(0, std::ssize(shape) - 1);
    Region rest = box;
    box.extents[d] = chance.between(0, box.extents[d]);
    rest.offsets[d] += box.extents[d];
    rest.extents[d] -= box.extents[d];
    boxes.push_back(rest);
  }
  return boxes;
}

inline Shape any_shape(Chance& chance) {
  Shape shape(chance.between(1, 4));
  for (int64_t& extent : shape) extent = chance.between(1, 7);
  return shape;
}

}  // namespace weightsync
