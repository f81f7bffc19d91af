// The rendezvous of an engine's workers. It happens once, over an abstract Unix socket on which
// worker 0 listens.
#pragma once

#include <functional>

#include "sync/base/json.h"
#include "weightsync/receiver.h"

namespace weightsync::server_side {

/// Collective. Every worker runs `introduce`, and then worker 0 runs `decide` on the results, in
/// rank order. Every worker returns the result of `decide`, or throws the first failure.
Json rendezvous(const Workers& workers, const std::function<Json()>& introduce,
                const std::function<Json(const std::vector<Json>&)>& decide);

}  // namespace weightsync::server_side
