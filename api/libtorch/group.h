// Adapts a c10d process group to the core's Group.
#pragma once

#include "sync/collective/group.h"
#include "weightsync/libtorch.h"

namespace weightsync::libtorch {

/// Returns the model's GPU. It does not throw for a bad model, which is refused later.
at::Device gpu_of(const std::function<Model()>& model);

/// `timeout` applies to each collective. A group that has only NCCL runs them on `gpu_device`.
std::shared_ptr<Group> group_for(const c10::intrusive_ptr<torch::CustomClassHolder>& group,
                                 double timeout, at::Device gpu_device);

}  // namespace weightsync::libtorch
