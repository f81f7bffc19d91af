// The unit in which tensors are handed to stock engines.
#pragma once

#include "sync/tensor/manifest.h"

namespace weightsync::trainer_side::stock {

/// A whole, contiguous tensor, under one of its names.
struct NamedTensor {
  TensorInfo info;
  std::byte* data = nullptr;
};

}  // namespace weightsync::trainer_side::stock
