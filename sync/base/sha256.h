// SHA-256, through OpenSSL.
#pragma once

#include <span>
#include <string>

namespace weightsync {

/// Returns the hash in hexadecimal.
std::string sha256(std::span<const std::byte> bytes);

}  // namespace weightsync
