#include "sync/transport/nccl/nccl.h"

#include "sync/transport/nccl/members.h"

namespace weightsync {

Transport nccl_transport() {
  return {.name = "nccl",
          .placement = Placement::kGpu,
          .maps_snapshot = false,
          .crosses_hosts = true,
          .sends_by_kernel = true,
          .listen = listen_nccl,
          .dial = dial_nccl,
          .describe = [](const Endpoint& rank) -> Json {
            return NcclMember::of(rank.device.index, !rank.is_named);
          },
          .plan = plan_communicator};
}

}  // namespace weightsync
