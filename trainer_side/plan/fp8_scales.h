// Which tensors travel in FP8, and the scales that go with them. Pure functions.
#pragma once

#include "kernels/fp8.h"
#include "sync/model/conversions.h"

namespace weightsync::trainer_side {

/// By the name of their weight.
using Scales = std::map<std::string, TensorInfo>;

/// Of the trainer's tensors that the engine holds in FP8, with scales beside them.
Scales scales_among(const Manifest& engine, const Manifest& trainer);
Scales scales_of_linears(const Manifest& trainer, const SharedConversions& conversions,
                         bool per_channel);

/// Under a name for each of the weight's.
std::optional<TensorInfo> scales_for(const TensorInfo& weight, const Scales& scales);
/// Refuses scales that are neither for blocks of 128 by 128 nor for rows.
Blocks blocks_of(const TensorInfo& weight, const TensorInfo& scales);

}  // namespace weightsync::trainer_side
