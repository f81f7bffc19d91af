// A LibTorch model's tensors as they are now, under their clean names.
#pragma once

#include "sync/tensor/manifest.h"
#include "weightsync/libtorch.h"

namespace weightsync::libtorch {

struct Found {
  std::string name;
  at::Tensor tensor;
  Role role = Role::kUnknown;
  const Shard* shard = nullptr;
};

struct Entry : Found {
  const Lora* lora = nullptr;
  Found a;
  Found b;
};

/// The result points into `model`. Refuses a shard or an adapter that names no tensor.
std::vector<Entry> walk(const Model& model);

/// Refuses a tensor whose memory is not simply its values.
TensorView view_of(const at::Tensor& tensor, const std::string& name);
std::optional<DType> dtype_of(at::ScalarType type);

/// Runs `step`, and restates LibTorch's own exceptions without their backtraces.
template <typename Step>
auto in_torch(const Step& step) {
  try {
    return step();
  } catch (const c10::Error& error) {
    throw Error(error.what_without_backtrace());
  }
}

}  // namespace weightsync::libtorch
