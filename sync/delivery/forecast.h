// Works out which way a full version would take to an engine, and where it would be staged.
#pragma once

#include "sync/delivery/link.h"

namespace weightsync {

/// Collective. For a link with a mixed transport, returns the bytes that each of its two transports
/// would carry. `outputs` and `host` are this rank's.
std::map<std::string, int64_t> bytes_by_transport(Group& group, const EngineLink& link,
                                                  const OutputRanges& outputs, Locality host);

/// Collective. Asks the engine where each of its workers would stage the version.
std::vector<WorkerStaging> staging_of(Group& group, const EngineLink& link, bool in_buckets,
                                      Deadline deadline);

}  // namespace weightsync
