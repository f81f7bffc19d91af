#pragma once

#include "sync/protocol/control.h"
#include "sync/protocol/credentials.h"
#include "trainer_side/capture/cpu_delta.h"
#include "trainer_side/collective/group.h"
#include "trainer_side/fleet/senders.h"

namespace weightsync::trainer_side {

struct Engine {
  std::string name;
  std::string host;
  Control control;  // only on the rank that makes its control calls
  bool has_url = false;
};

/// From the answer to `slots`.
PlannedEngine engine_in(const Json& slots, const std::string& name);

/// One rank's end of a session.
struct Connection {
  std::string session;
  Transport transport{};
  Senders senders;
  /// Whether the engine takes a version before its digests are known.
  bool receives_early = false;
  bool swaps_in_place = false;
  /// Of the version that the engine has last taken from us, if the next may come as a delta.
  SharedDigests holds;
  double speed = 1.25e9;  // in bytes a second from this rank: 10 Gbit/s, until it is measured
  /// Why each transport before it was passed over.
  std::vector<std::string> notes;
};

/// Collective. Opens a session over the first of `transports` that works from `device`. The
/// credentials are on the engine's clock.
Connection handshake(Group& group, const Engine& engine, const PlannedEngine& planned,
                     const Credentials& credentials, const std::vector<Transport>& transports,
                     Device device, Deadline deadline);

}  // namespace weightsync::trainer_side
