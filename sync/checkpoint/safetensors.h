// Reads and lays out a safetensors file: a little-endian u64 N, N bytes of JSON, and then the
// tensors with no gaps.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "sync/tensor/manifest.h"

namespace weightsync {

constexpr size_t kLargestHeader = 100'000'000;

struct StoredTensor {
  TensorInfo info;     // with one name
  int64_t offset = 0;  // from the start of the file
};

/// Returns the tensors of a whole file, in the order of their data. Throws for any violation of the
/// format.
std::vector<StoredTensor> parse_safetensors(std::span<const std::byte> file);

/// Gives each tensor its offset, aligned to its element size, and returns the bytes that precede
/// the data. If `has_metadata_file`, the header is marked to show that a weightsync.json belongs to
/// the file.
std::string lay_out_safetensors(std::vector<StoredTensor>& tensors, bool has_metadata_file = false);
/// Returns whether the file's header has that mark.
bool is_marked(std::span<const std::byte> file);

}  // namespace weightsync
