// The nccl transport. All ranks and all of an engine's workers form one communicator. A TCP socket
// between each pair carries the handshake and the lists of chunks, and shows when a peer has gone.
//
// A shipment takes these steps:
// 1. The worker sends kCredit to every rank, as it is ready to receive.
// 2. The rank waits for its GPU's turn (see NcclSendQueue), and sends kWaiting meanwhile. It then
// waits
//    until the GPU has ended all other work, such as the trainer's collectives.
// 3. The rank sends its list of chunks, and launches its sends to this worker only.
// 4. The worker launches the matching receives, for one rank at a time, and answers kDone.
//
// The worker's receives run beside the engine's own collectives, in no agreed order. That cannot
// deadlock, even on a GPU that runs one NCCL kernel at a time: a receive is launched only after
// step 3, when nothing but that receive can hold up its send. So every receive that starts also
// ends, whatever the other workers do.
#pragma once

#include "sync/transport/nccl/communicator.h"
#include "sync/transport/transport.h"

namespace weightsync {

/// What a rank tells a worker as it dials. `worker` and `sender` are ranks in the communicator.
struct NcclHello {
  gpu::nccl::Id id{};
  int32_t size = 0;
  int32_t worker = 0;
  int32_t sender = 0;
};

/// `join` ends with a shipment that tests the communicator. No version has its sequence number.
constexpr uint64_t kWarmUpSequence = UINT64_MAX;
/// How many messages either end queues on its GPU before it waits for the oldest.
constexpr size_t kMessagesInFlight = 4;

std::unique_ptr<TransportReceiver> listen_nccl(const Endpoint& engine);
std::unique_ptr<Sender> dial_nccl(const Endpoint& rank, const std::string& address,
                                  Deadline deadline);

}  // namespace weightsync
