// The size limit for control messages.
#pragma once

#include <cstddef>

namespace weightsync {

/// The limit in bytes for a control call and for its answer, over HTTP or a socket.
constexpr size_t kLargestControlMessage = size_t{128} << 20;

}  // namespace weightsync
