// Finds out which of a publisher's engines have receivers, and which are stock engines.
#pragma once

#include "sync/collective/socket_group.h"
#include "sync/delivery/health_monitor.h"
#include "trainer_side/gathered/delivery.h"
#include "trainer_side/options.h"

namespace weightsync::trainer_side {

struct EngineList {
  std::vector<EngineHandle> engines;  // those that have receivers, or have not answered yet
  size_t others = 0;                  // the number of stock engines and sinks
  bool can_change = false;            // whether a function lists the URLs
  /// Set if any of `engines` has a URL, or the list can change.
  std::shared_ptr<HealthMonitor> monitor;
};

/// Collective. Waits until enough engines have started, and identifies each. Stock engines and
/// sinks are added to `gathered`.
EngineList list_engines(SocketGroup& group, const PublisherOptions& options,
                        GatheredDelivery& gathered, Deadline deadline);

}  // namespace weightsync::trainer_side
