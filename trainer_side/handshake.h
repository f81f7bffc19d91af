#pragma once

#include "sync/control.h"
#include "sync/transport/transport.h"
#include "trainer_side/group.h"

namespace weightsync::trainer_side {

struct Engine {
  std::string name;
  std::string host;
  Control control;  // only on the rank that makes its control calls
};

struct Credentials {
  std::string incarnation;
  bool is_push = false;
  bool force = false;
};

/// One rank's end of a session.
struct Connection {
  std::string session;
  Transport transport{};
  std::unique_ptr<Sender> sender;
  /// Whether the engine takes a version before its digests are known.
  bool receives_early = false;
  /// Why each transport before it was passed over.
  std::vector<std::string> notes;
};

/// Collective. Opens a session over the first of `transports` that works from `device`.
Connection shake_hands(Group& group, const Engine& engine, const PlannedEngine& planned,
                       const Credentials& credentials, const std::vector<Transport>& transports,
                       Device device, Deadline deadline);

/// The engine gives up a little before we do, so that its reason arrives.
double engine_timeout(Deadline deadline);

}  // namespace weightsync::trainer_side
