// Builds the arguments of the GPU kernel that packs or unpacks a strided tensor.
#pragma once

#include "kernels/cuda/batch.h"
#include "sync/tensor/tensor_view.h"

namespace weightsync::gpu {

/// Describes a copy of the view's elements [first, first + count) to `packed` if `packs` is set,
/// and otherwise from `packed`.
inline cuda::StridedCopy strided_copy(const TensorView& view, int64_t first, int64_t count,
                                      std::byte* packed, bool packs) {
  cuda::StridedCopy copy{.strided = view.data,
                         .packed = packed,
                         .packs = packs,
                         .element_size = static_cast<int>(size_of(view.dtype)),
                         .dimensions = static_cast<int>(view.shape.size()),
                         .first = first,
                         .count = count};
  std::ranges::copy(view.shape, copy.shape.begin());
  std::ranges::copy(view.strides, copy.strides.begin());
  return copy;
}

}  // namespace weightsync::gpu
