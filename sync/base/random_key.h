// Random keys that identify sessions, connections and sockets.
#pragma once

#include <string>

namespace weightsync {

/// Returns 128 random bits as kKeyBytes hexadecimal digits.
std::string random_key();

constexpr size_t kKeyBytes = 32;

}  // namespace weightsync
