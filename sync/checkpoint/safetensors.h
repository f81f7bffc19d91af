// One safetensors file: a little-endian u64 N, N bytes of JSON, then the tensors with no gaps.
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

/// The tensors of a whole file, in the order of their data. Refuses any breach of the format.
std::vector<StoredTensor> parse_safetensors(std::span<const std::byte> file);

/// Gives each tensor its offset, aligned to its element size, and returns the bytes before the
/// data. A file that `is_recorded` is marked as one that a weightsync.json belongs to.
std::string lay_out_safetensors(std::vector<StoredTensor>& tensors, bool is_recorded = false);
bool is_marked(std::span<const std::byte> file);

}  // namespace weightsync
