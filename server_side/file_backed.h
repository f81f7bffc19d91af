#pragma once

#include <cstdint>
#include <vector>

namespace weightsync {

/// For each address, whether a write there would reach a file on disk, or fault.
std::vector<bool> unsafe_to_write(const std::vector<uintptr_t>& addresses);

}  // namespace weightsync
