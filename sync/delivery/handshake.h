// Opens a session with an engine: picks a transport, and connects every rank to every worker.
#pragma once

#include "sync/collective/group.h"
#include "sync/delivery/chains.h"
#include "sync/delivery/pairs.h"
#include "sync/delivery/send_plan.h"
#include "sync/delivery/senders.h"
#include "sync/protocol/calls.h"

namespace weightsync {

/// How to reach an engine that has a receiver.
struct EngineHandle {
  std::string name;
  std::string host;
  Control control;  // set only on the rank that makes the engine's control calls
  bool has_url = false;
};

/// One rank's end of a session.
struct SenderSession {
  SessionId session;
  Transport transport{};
  WorkerSenders senders;
  bool swaps_in_place = false;        // as in OpenAnswer
  int64_t full_bytes = 0;             // what all ranks send of a full version
  std::optional<SendPlan> send_plan;  // of the last version that had a snapshot
  /// The digests of the last version that the engine took from us. Valid only if the next version
  /// may be a delta.
  SharedDigests delta_base;
  /// Whether the engine staged its last full version on the host, for lack of GPU memory.
  bool has_full_gpu = false;
  /// False until this session's first commit, because receiving takes the engine over from an older
  /// trainer. Also false if receiving would overwrite the version that a rollback needs.
  bool is_refusal_harmless = false;
  double speed = 1.25e9;  // bytes a second from this rank; 10 Gbit/s until it is measured
  /// Why each transport that was tried before this one was passed over.
  std::vector<std::string> notes;
  std::string backend;    // as in EngineReport
  std::string plan_hash;  // equal for engines whose workers take the same bytes
  bool has_committed = false;
  PeerLinkState peers;
};

/// Moves the tensors and the layout out of `slots`.
PlannedEngine engine_in(SlotsAnswer& slots, const std::string& name);

/// Returns the body of `open`, still without a transport.
OpenRequest open_request_for(const PlannedEngine& planned, const Credentials& credentials,
                             int senders);

/// Collective. Opens a session over the first of `transports` that works from `device`. Times in
/// `credentials` must be on the engine's clock.
SenderSession handshake(Group& group, const EngineHandle& engine, const PlannedEngine& planned,
                        const Credentials& credentials, const std::vector<Transport>& transports,
                        const Pairs& pairs, Device device, Deadline deadline);

}  // namespace weightsync
