#pragma once

#include "trainer_side/fleet/health_monitor.h"
#include "trainer_side/gathered/delivery.h"
#include "trainer_side/options.h"

namespace weightsync::trainer_side {

struct EngineList {
  std::vector<Engine> engines;  // that have receivers, or have not answered
  size_t others = 0;
  bool can_change = false;
  /// If some are reached by a URL, or may come to be.
  std::shared_ptr<HealthMonitor> monitor;
};

/// Collective. Waits until enough engines have started, and finds out what each is. Those that have
/// no receiver are added to `turns`.
EngineList list_engines(Group& group, const PublisherOptions& options, GatheredDelivery& turns,
                        Deadline deadline);

}  // namespace weightsync::trainer_side
