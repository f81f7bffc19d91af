// The Coordinator's calls that link its workers to those of another engine, for fan-out.
#include "server_side/coordinator/coordinator.h"
#include "sync/net/socket.h"

namespace weightsync::server_side {

OpenAnswer Coordinator::open_peer(const SessionId& session, Deadline deadline) {
  OpenAnswer opened{.session = random_key()};
  for (const OpenAnswer& worker :
       workers_.ask(worker_calls::kOpenPeer, {session, opened.session}, deadline))
    opened.addresses.push_back(worker.addresses.at(0));
  return opened;
}

Empty Coordinator::dial_peer(const DialPeerRequest& request, Deadline deadline) {
  if (request.slots_hash != hash_ || request.opened.addresses.size() != workers_.size() ||
      request.localities.size() != workers_.size())
    throw Error("the peer has other slots");
  std::unique_lock<std::timed_mutex> lock;
  if (request.served) {
    require_seconds("stall_timeout", request.stall_timeout);
    lock = lock_between_updates(deadline);
    const std::optional<Version> served = workers_.own().gate().state().version;
    if (!served || served->id() != request.served->id()) throw Error("it serves another version");
    if (pending_) throw Error("an update is in progress; try again");
  }
  const auto request_for = [&](size_t worker) {
    const DataAddress& peer = request.opened.addresses[worker];
    if (request.localities[worker] != options_.localities.at(worker) &&
        is_loopback(numeric_address(peer.host.empty() ? request.host : peer.host))) {
      throw Error("the peer is on another host, and its URL has a loopback address");
    }
    DialPeerRequest own = request;
    own.opened.addresses = {peer};
    return own;
  };
  workers_.ask_each(worker_calls::kDialPeer, request_for, deadline);
  return {};
}

Empty Coordinator::attach_peer(const SessionId& session, Deadline deadline) {
  workers_.ask(worker_calls::kAttachPeer, session, deadline);
  return {};
}

}  // namespace weightsync::server_side
