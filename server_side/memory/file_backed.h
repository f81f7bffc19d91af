// Makes weights that are mapped from a file safe to overwrite.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace weightsync::server_side {

/// Replaces each (address, size) span with a private copy, if a write to it would fault or reach a
/// file on disk. The copy has the same address, so every view of the memory stays valid.
void detach_from_files(const std::vector<std::pair<uintptr_t, size_t>>& spans);

/// Replaces the span with a private copy, whatever it is mapped from.
void detach_memory(const std::byte* data, size_t size);

/// Like detach_from_files, but only where a write would fault.
void detach_read_only(const std::vector<std::pair<uintptr_t, size_t>>& spans);

/// Returns the index of the first span that the CPU cannot fully read, such as one on a GPU.
std::optional<size_t> first_unreadable(const std::vector<std::pair<uintptr_t, size_t>>& spans);

}  // namespace weightsync::server_side
