// Describes a LibTorch trainer's model to the core.
#pragma once

#include "trainer_side/model/model.h"
#include "weightsync/libtorch.h"

namespace weightsync::libtorch {

/// Returns this rank's shards of the model's tensors. The result holds only addresses, so the
/// tensors are appended to `alive`, which must be kept for as long as the core uses the result.
trainer_side::Model describe(const Model& model, std::vector<at::Tensor>& alive);

}  // namespace weightsync::libtorch
