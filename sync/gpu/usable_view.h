// Checks that the kernels can work on a tensor's memory.
#pragma once

#include "sync/tensor/tensor_view.h"

namespace weightsync {

/// Throws an error that names the tensor if the kernels cannot use its memory.
void require_usable(const TensorView& view, const std::string& name);

}  // namespace weightsync
