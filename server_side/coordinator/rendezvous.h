// How an engine's workers find each other: once, over an abstract Unix socket of worker 0's.
#pragma once

#include <functional>

#include "sync/base/json.h"
#include "weightsync/receiver.h"

namespace weightsync::server_side {

/// Collective. Every worker runs `introduce`, and then worker 0 runs `decide` on the results, in
/// order of rank. All get what that returns, or else the first failure.
Json rendezvous(const Workers& workers, const std::function<Json()>& introduce,
                const std::function<Json(const std::vector<Json>&)>& decide);

}  // namespace weightsync::server_side
