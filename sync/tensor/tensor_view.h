// A non-owning view of a strided tensor, and the hashing of such views.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "kernels/digest.h"
#include "kernels/dtype.h"
#include "sync/base/memory.h"
#include "sync/tensor/region_map.h"

namespace weightsync {

int64_t element_count(const Shape& shape);
/// Returns the strides of a contiguous tensor, in elements.
Shape strides_of(const Shape& shape);
/// Formats a shape as "[32000, 4096]".
std::string to_string(const Shape& shape);

/// Strided memory that someone else owns. Strides are in elements.
struct TensorView {
  std::byte* data = nullptr;
  DType dtype = DType::kF32;
  Shape shape;
  Shape strides;
  Device device;

  static TensorView contiguous(std::byte* data, DType dtype, Shape shape);

  int64_t count() const { return element_count(shape); }
  bool is_contiguous() const;
  bool operator==(const TensorView&) const = default;

  /// Copies elements [first, first + n), in row-major order, out of the view or into it.
  void read(int64_t first, int64_t n, std::byte* out) const;
  void write(int64_t first, int64_t n, const std::byte* in) const;
};

/// Elements [first, first + count) of one tensor in a list, such as a worker's slots.
struct ElementRange {
  size_t tensor = 0;
  int64_t first = 0;
  int64_t count = 0;
  std::byte* data = nullptr;  // where a packed copy of those elements lies, if there is one
};

/// Splits the views into ranges that are small enough to be the work items of a parallel loop.
std::vector<ElementRange> element_ranges_of(const std::vector<TensorView>& views);

/// Computes the digest sums of views in host memory, on all of the caller's cores. `regions` says
/// which part of its tensor each view holds. If it is empty, the views are whole tensors.
std::vector<DigestSum> sum_tensors(const std::vector<TensorView>& views,
                                   std::span<const RegionMap> regions = {});

}  // namespace weightsync
