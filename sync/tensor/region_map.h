// Maps the elements of a region (a box within a tensor) to those of the whole tensor. Both are
// counted in row-major order.
#pragma once

#include "kernels/digest.h"
#include "kernels/gaps.h"
#include "weightsync/tensor.h"

namespace weightsync {

inline Region whole_of(const Shape& shape) {
  return {Shape(shape.size(), 0), shape};
}
/// Returns whether the region has the tensor's number of dimensions and lies within the tensor. An
/// empty region may start past the end.
bool fits(const Region& region, const Shape& shape);
/// Formats a region as "[0:64, 8:16]".
std::string to_string(const Region& region);

/// Elements [first, first + count) of a region. In the tensor they begin at element `index`, and
/// are evenly spaced as `gaps` says.
struct Stripe {
  int64_t first = 0;
  int64_t count = 0;
  int64_t index = 0;
  Gaps gaps;
};

class RegionMap {
 public:
  /// The region must fit the shape.
  RegionMap(const Shape& shape, const Region& region);

  /// Returns how many of the region's elements come before element `index` of the tensor.
  int64_t before(int64_t index) const;
  /// Splits the region's elements [first, first + count) into stripes. A region that is sliced
  /// along one dimension gives at most one stripe.
  std::vector<Stripe> stripes(int64_t first, int64_t count) const;
  /// Returns the contribution to the tensor's digest of the region's elements [first, first +
  /// count), which are contiguous at `data`.
  DigestSum sum(const std::byte* data, DType dtype, int64_t first, int64_t count) const;

 private:
  struct Dimension {
    int64_t size = 1;
    int64_t offset = 0;
    int64_t extent = 1;
  };
  std::vector<Dimension> dimensions_;  // coalesced where possible, innermost first
};

}  // namespace weightsync
