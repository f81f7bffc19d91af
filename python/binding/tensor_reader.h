// Reads where a plain torch tensor's elements are, without linking LibTorch.
#pragma once

#include "python/binding/convert.h"
#include "trainer_side/model/relocations.h"

namespace weightsync::python {

struct DlpackTensor;

class TensorReader {
 public:
  /// `dlpack` is torch's capsule of DLPack's C exchange API, which is ten times as fast as a
  /// tensor's Python methods. Older releases of torch have none, and pass None.
  explicit TensorReader(nb::handle dlpack);

  /// Returns the tensor's memory, and appends its dtype, device, shape and strides to `layout`.
  trainer_side::AddressRange read(nb::handle tensor, std::vector<uintptr_t>& layout) const;
  /// Whether what `read` has appended at `layout` has the view's shape and strides.
  static bool has_layout(const uintptr_t* layout, const TensorView& view);

 private:
  int (*describe_)(void* tensor, DlpackTensor* out) = nullptr;
};

}  // namespace weightsync::python
