// Predicts which tensors an engine's own loader expects, from the checkpoint that it started from.
#pragma once

#include <optional>

#include "sync/checkpoint/reader.h"

namespace weightsync {

/// What an engine's config says about the checkpoint that it was started from.
struct LoadSettings {
  std::optional<DType> dtype;  // the dtype that the engine computes in
  int64_t layers = 0;          // 0 if unknown
  bool ties_head = false;
  bool has_head = true;
};

struct LoadedTensors {
  Manifest tensors;
  std::vector<size_t> positions;  // each tensor's index in the folder
  Manifest draft;  // the layers that only speculative decoding reads, which are optional
};

/// Returns the tensors that a version must have to replace the folder's, in an engine that loads
/// them with its own loader. Tensors in the folder's most common dtype get the engine's dtype,
/// except for fp32 routers.
LoadedTensors loaded_tensors(const CheckpointFolder& folder, const LoadSettings& settings);

}  // namespace weightsync
