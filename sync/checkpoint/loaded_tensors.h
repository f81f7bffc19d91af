#pragma once

#include <optional>

#include "sync/checkpoint/reader.h"

namespace weightsync {

/// What an engine's config says about the checkpoint that it was started from.
struct LoadSettings {
  std::optional<DType> dtype;  // that it computes in
  int64_t layers = 0;          // 0 if unknown
  bool ties_head = false;
  bool has_head = true;
};

struct LoadedTensors {
  Manifest tensors;
  std::vector<size_t> positions;  // of each in the folder
};

/// The tensors that a version must have, in place of the folder's, for an engine whose own loader
/// takes them. Those in the folder's commonest dtype get the engine's, except for fp32 routers.
LoadedTensors loaded_tensors(const CheckpointFolder& folder, const LoadSettings& settings);

}  // namespace weightsync
