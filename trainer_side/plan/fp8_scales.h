// Decides which tensors are sent in FP8, and describes their scale tensors. Pure functions.
#pragma once

#include "kernels/fp8.h"
#include "sync/model/conversions.h"

namespace weightsync::trainer_side {

/// Scale tensors, keyed by the name of their weight.
using Scales = std::map<std::string, TensorInfo>;

/// Returns the scales of the trainer's tensors that the engine holds in FP8 with a scale tensor.
Scales scales_among(const Manifest& engine, const Manifest& trainer);
/// Returns scales for the model's linear layers. Throws if no layer can be quantised.
Scales scales_of_linears(const Manifest& trainer, const SharedConversions& conversions,
                         bool per_channel);

/// Returns the weight's scale tensor, if any. A tied weight's scales are tied in the same way.
std::optional<TensorInfo> scales_for(const TensorInfo& weight, const Scales& scales);
/// Returns the block layout. Throws unless the scales are for 128 by 128 blocks or for rows.
Blocks blocks_of(const TensorInfo& weight, const TensorInfo& scales);

}  // namespace weightsync::trainer_side
