#include "sync/protocol/version_order.h"

#include <tuple>

namespace weightsync {

bool VersionOrder::precedes(const VersionOrder& other) const {
  // Start times are not compared for one trainer, because two translations of the same time differ
  // by the latency of a call.
  if (trainer == other.trainer)
    return std::tie(sequence, overrides) < std::tie(other.sequence, other.overrides);
  return std::tie(started, trainer) < std::tie(other.started, other.trainer);
}

VersionOrder VersionOrder::translated(double offset) const {
  return {trainer, trainer.empty() ? kNeverStarted : started + offset, sequence, overrides};
}

}  // namespace weightsync
