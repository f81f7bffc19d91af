// The body of the /metrics route.
#pragma once

#include "sync/base/json.h"

namespace weightsync::server_side {

/// Formats an engine's status in Prometheus's text format.
std::string metrics_of(const Json& status);

}  // namespace weightsync::server_side
