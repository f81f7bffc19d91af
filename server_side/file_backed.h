#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace weightsync::server_side {

/// Takes spans of memory as (address, size). Where a write would reach a file on disk, or fault, it
/// puts a private copy at the same address, so that every view of that memory follows.
void detach_from_files(const std::vector<std::pair<uintptr_t, size_t>>& spans);

}  // namespace weightsync::server_side
