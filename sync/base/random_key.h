#pragma once

#include <string>

namespace weightsync {

/// 128 random bits as text, for keys and for socket names.
std::string random_key();

constexpr size_t kKeyBytes = 32;

}  // namespace weightsync
