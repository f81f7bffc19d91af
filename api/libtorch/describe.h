#pragma once

#include "trainer_side/model/model.h"
#include "weightsync/libtorch.h"

namespace weightsync::libtorch {

/// Which pieces of which tensors this rank holds. The core has only their addresses, so `alive`
/// takes the tensors, and must be kept during the call.
trainer_side::Model describe(const Model& model, std::vector<at::Tensor>& alive);

}  // namespace weightsync::libtorch
