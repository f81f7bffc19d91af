// Checks in advance that NCCL can connect the trainer to a stock vLLM. NCCL refuses unequal
// versions and shared GPUs only once every rank has joined, and a failed join can damage vLLM.
#pragma once

#include "sync/base/json.h"

namespace weightsync::trainer_side::stock {

struct NcclTrainer {
  int version = 0;
  int device = 0;
  bool is_on_engines_host = false;
};

/// Throws if vLLM's answer to /server_info shows another NCCL version or a shared GPU. Anything
/// that `info` does not show is assumed to be fine.
void require_nccl_peer(const Json& info, const NcclTrainer& trainer);

}  // namespace weightsync::trainer_side::stock
