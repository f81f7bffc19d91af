// The rdma transport. The engine reads the snapshot with one-sided reads, through NIXL. Frames
// travel over TCP as in framed.h, and so do deltas. A chunk's frame only says where the chunk lies.
//
// Each snapshot has a NIXL agent of its own, which registers nothing else. The sender passes that
// agent's metadata in a kSource frame, so only a worker that has the session's key learns it. A
// worker gives no metadata to its senders, so they cannot write to it. With fan-out, a worker is
// itself a sender, and its staging buffer is the snapshot that it exposes to the next worker.
//
// A worker reads into a few small buffers, and copies from those into the sink. A read cannot be
// cancelled, so one that is still under way after a failure must not point at the engine's memory.
#pragma once

#include "sync/transport/rdma/nixl.h"
#include "sync/transport/transport.h"

namespace weightsync {

/// What a worker needs to read a snapshot. On the wire, the metadata follows the region.
struct RdmaSource {
  nixl::MemoryRegion region;
  std::string metadata;

  bool operator==(const RdmaSource&) const = default;
};

/// How many bytes a worker reads from each sender when they connect.
constexpr int64_t kRdmaProbeBytes = 4096;

/// What `Transport::plan` needs to know of a rank or a worker.
struct RdmaEndpointInfo {
  std::string host;
  RdmaDevices devices;
  bool is_auto = false;          // for a rank: the user has not named the transport
  bool has_certificate = false;  // for a worker
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RdmaEndpointInfo, host, devices, is_auto, has_certificate)

std::unique_ptr<TransportReceiver> listen_rdma(const Endpoint& engine);
std::unique_ptr<Sender> dial_rdma(const Endpoint& rank, const std::string& address,
                                  Deadline deadline);

}  // namespace weightsync
