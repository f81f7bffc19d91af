#include "sync/store/blocks.h"

#include <algorithm>

#include "kernels/cpu/kernels.h"

namespace weightsync {

uint32_t block_checksum(std::span<const std::byte> bytes) {
  const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  return static_cast<uint32_t>(cpu::digest_of_bytes(text).low);
}

BlockGrid::BlockGrid(const Manifest& manifest) : manifest_(manifest) {
  for (const TensorInfo& info : manifest) {
    const int64_t size = info.is_kept ? 0 : info.bytes();
    firsts_.push_back(firsts_.back() + (size + kStoreBlockBytes - 1) / kStoreBlockBytes);
    bytes_ += size;
  }
}

TensorByteRange BlockGrid::bytes_of(int64_t block) const {
  const auto tensor =
      static_cast<size_t>(std::ranges::upper_bound(firsts_, block) - firsts_.begin() - 1);
  const int64_t offset = (block - firsts_[tensor]) * kStoreBlockBytes;
  return {tensor, offset, std::min(kStoreBlockBytes, manifest_[tensor].bytes() - offset)};
}

}  // namespace weightsync
