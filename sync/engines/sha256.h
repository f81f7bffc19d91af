// SHA-256, for comparing a few small tensors with vLLM's checksums. That use does not justify
// linking a cryptographic library into the wheel.
#pragma once

#include <span>
#include <string>

namespace weightsync {

/// Returns the hash in hexadecimal.
std::string sha256(std::span<const std::byte> bytes);

}  // namespace weightsync
