// Carries a block of bytes in a JSON string.
#pragma once

#include <span>
#include <string>
#include <vector>

namespace weightsync {

std::string to_base64(std::span<const std::byte> bytes);
/// Throws unless `text` is base64 for a whole number of items of `item_size` bytes.
std::vector<std::byte> from_base64(std::string_view text, size_t item_size);

}  // namespace weightsync
