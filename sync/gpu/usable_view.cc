#include "sync/gpu/usable_view.h"

#include "sync/gpu/driver.h"

namespace weightsync {

void require_usable(const TensorView& view, const std::string& name) {
  if (view.data == nullptr && view.count() > 0) throw Error(cat(name, " has no memory"));
  if (!view.device.is_gpu()) return;
  try {
    gpu::driver::require();
  } catch (const Error& missing) {
    throw Error(cat(name, " is on ", view.device.name(), ", but ", missing.what()));
  }
  if (reinterpret_cast<uintptr_t>(view.data) % std::min<int64_t>(size_of(view.dtype), 4) != 0)
    throw Error(cat(name, " is not aligned to its elements, which a GPU needs"));
  if (!view.is_contiguous() && view.shape.size() > cuda::StridedCopy::kMostDimensions) {
    throw Error(cat(name, " is strided over more than ", cuda::StridedCopy::kMostDimensions,
                    " dimensions; make it contiguous"));
  }
}

}  // namespace weightsync
