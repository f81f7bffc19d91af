// Checks that replicas are equal. Ranks that hold the same shard of a parameter are its replicas,
// and any of them may be chosen to send it.
#pragma once

#include "sync/collective/group.h"
#include "trainer_side/model/model.h"

namespace weightsync::trainer_side {

/// Returns each view's digest sum, computed on the model's device. On a GPU, it waits for the
/// model's stream.
std::vector<DigestSum> sums_on_device(const std::vector<TensorView>& views, const Model& model);

/// Collective. Throws a mismatch that names a tensor and two ranks whose replicas of it differ.
/// A rank sends one hash for each way in which tensors are replicated, not one for each tensor.
void require_equal_replicas(Group& group, const Model& model,
                            const std::vector<Positions>& positions);

}  // namespace weightsync::trainer_side
