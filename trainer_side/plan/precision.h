// Which tensors stay in fp32 when the rest of a model is in half precision, as MoE routers do.
#pragma once

#include "trainer_side/plan/version_schema.h"

namespace weightsync::trainer_side {

/// Of F32, BF16 and F16, the dtype that most of the form's elements have. FP8's scales do not
/// count.
std::optional<DType> commonest_dtype_in(const VersionSchema& schema);

/// The indices of the form's tensors that stay in fp32 if the model is converted to `dtype`. Where
/// the framework does not say, they are the fp32 tensors of a model that is mostly narrower.
std::set<size_t> kept_in_fp32(const Model& model, const VersionSchema& schema,
                              std::optional<DType> dtype);

}  // namespace weightsync::trainer_side
