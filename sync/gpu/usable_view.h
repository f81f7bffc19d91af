#pragma once

#include "sync/tensor/tensor_view.h"

namespace weightsync {

/// Refuses, by name, memory that the kernels cannot use.
void require_usable(const TensorView& view, const std::string& name);

}  // namespace weightsync
