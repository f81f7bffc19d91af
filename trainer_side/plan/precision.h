// Decides which tensors, such as MoE routers, stay in fp32 when the rest is in half precision.
#pragma once

#include "trainer_side/plan/version_schema.h"

namespace weightsync::trainer_side {

/// Returns whichever of F32, BF16 and F16 most of the schema's elements have. FP8 scales do not
/// count.
std::optional<DType> commonest_dtype_in(const VersionSchema& schema);

/// Returns the indices of the schema's tensors that stay in fp32 if the model is converted to
/// `dtype`. If the framework does not name them, they are the fp32 tensors of a model that is
/// mostly in a narrower dtype.
std::set<size_t> kept_in_fp32(const Model& model, const VersionSchema& schema,
                              std::optional<DType> dtype);

}  // namespace weightsync::trainer_side
