// NCCL refuses unequal versions and shared GPUs only once every rank has joined, and a failed join
// can damage vLLM. So both are first looked for in what vLLM says of itself.
#pragma once

#include "sync/base/json.h"

namespace weightsync::trainer_side::stock {

struct NcclTrainer {
  int version = 0;
  int device = 0;
  bool is_on_engines_host = false;
};

/// `info` is vLLM's answer to /server_info. What that does not tell counts as fitting.
void require_nccl_peer(const Json& info, const NcclTrainer& trainer);

}  // namespace weightsync::trainer_side::stock
