#pragma once

#include <span>
#include <string>

namespace weightsync {

/// In hexadecimal. It is only for comparing a few small tensors with vLLM's checksums, which does
/// not justify linking a cryptographic library into the wheel.
std::string sha256(std::span<const std::byte> bytes);

}  // namespace weightsync
