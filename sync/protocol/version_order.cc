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

bool has_fenced(const Json& status, const std::string& trainer) {
  const Json& holder = status.at("trainer");
  return !holder.is_null() && std::ranges::count(holder.at("replaces"), Json(trainer)) > 0;
}

VersionComparison compare_with_engine(const Json& status, const std::string& trainer,
                                      uint64_t sequence) {
  if (has_fenced(status, trainer)) return VersionComparison::kOutdated;
  const VersionOrder last = status.at("order");
  if (last.trainer != trainer || sequence > last.sequence) return VersionComparison::kNew;
  if (sequence < last.sequence) return VersionComparison::kOutdated;
  const bool has_lost_it = last.overrides == 0 && status.at("version").is_null();
  return has_lost_it ? VersionComparison::kNew : VersionComparison::kCurrent;
}

}  // namespace weightsync
