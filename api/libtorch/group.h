#pragma once

#include "trainer_side/collective/group.h"
#include "weightsync/libtorch.h"

namespace weightsync::libtorch {

/// `timeout` is for each collective. A group that has only NCCL runs them on `card`.
std::shared_ptr<trainer_side::Group> group_for(
    const c10::intrusive_ptr<torch::CustomClassHolder>& group, double timeout, at::Device card);

}  // namespace weightsync::libtorch
