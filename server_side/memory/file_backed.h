#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace weightsync::server_side {

/// Takes spans of memory as (address, size). Where a write would reach a file on disk, or fault, it
/// puts a private copy at the same address, so that every view of that memory follows.
void detach_from_files(const std::vector<std::pair<uintptr_t, size_t>>& spans);

/// Likewise, whatever the span is mapped from.
void detach_memory(const std::byte* data, size_t size);

/// Likewise, but only where a write would fault.
void detach_read_only(const std::vector<std::pair<uintptr_t, size_t>>& spans);

/// The first span that the host cannot read all of, such as one on a GPU.
std::optional<size_t> first_unreadable(const std::vector<std::pair<uintptr_t, size_t>>& spans);

}  // namespace weightsync::server_side
