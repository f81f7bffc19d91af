// Lists a LibTorch model's current tensors, with wrappers' segments removed from their names.
#pragma once

#include "sync/tensor/manifest.h"
#include "weightsync/libtorch.h"

namespace weightsync::libtorch {

struct FoundTensor {
  std::string name;
  at::Tensor tensor;
  Role role = Role::kUnknown;
  const Shard* shard = nullptr;
};

/// A tensor of the model. If it has a LoRA adapter, `a` and `b` are the factors.
struct Entry : FoundTensor {
  const Lora* lora = nullptr;
  FoundTensor a;
  FoundTensor b;
};

/// The result points into `model`. Refuses a shard or an adapter that names no tensor.
std::vector<Entry> walk(const Model& model);

/// Refuses a tensor whose memory does not simply hold its values, such as a sparse one.
TensorView view_of(const at::Tensor& tensor, const std::string& name);
std::optional<DType> dtype_of(at::ScalarType type);

/// Runs `step`, and rethrows LibTorch's exceptions as Error, without their backtraces.
template <typename Step>
auto in_torch(const Step& step) {
  try {
    return step();
  } catch (const c10::Error& error) {
    throw Error(error.what_without_backtrace());
  }
}

}  // namespace weightsync::libtorch
