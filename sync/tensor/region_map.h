// Between the elements of a region, counted in row-major order, and those of its tensor.
#pragma once

#include "kernels/digest.h"
#include "kernels/gaps.h"
#include "weightsync/tensor.h"

namespace weightsync {

inline Region whole_of(const Shape& shape) {
  return {Shape(shape.size(), 0), shape};
}
/// Whether it has the tensor's dimensions, and lies within them. An empty one may lie past the end.
bool fits(const Region& region, const Shape& shape);
/// As "[0:64, 8:16]".
std::string to_string(const Region& region);

/// Elements [first, first + count) of a region. They begin at element `index` of the tensor.
struct Stripe {
  int64_t first = 0;
  int64_t count = 0;
  int64_t index = 0;
  Gaps gaps;
};

class RegionMap {
 public:
  /// The region must fit.
  RegionMap(const Shape& shape, const Region& region);

  /// How many of the region's elements come before element `index` of the tensor.
  int64_t before(int64_t index) const;
  /// For a slice along one dimension, there is at most one.
  std::vector<Stripe> stripes(int64_t first, int64_t count) const;
  /// What the region's elements [first, first + count), packed at `data`, add to the tensor's
  /// digest.
  DigestSum sum(const std::byte* data, DType dtype, int64_t first, int64_t count) const;

 private:
  struct Dimension {
    int64_t size = 1;
    int64_t offset = 0;
    int64_t extent = 1;
  };
  std::vector<Dimension> dimensions_;  // as few as describe it; the innermost first
};

}  // namespace weightsync
