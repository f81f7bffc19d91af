#include "sync/store/blocks.h"

#include <algorithm>

#include "kernels/cpu/kernels.h"

namespace weightsync {
namespace {

Digest digest_as_bytes(std::span<const std::byte> bytes) {
  const int64_t size = std::ssize(bytes);
  return tensor_digest(cpu::digest(bytes.data(), DType::kU8, 0, size), DType::kU8, {&size, 1});
}

}  // namespace

Digest text_digest(std::string_view text) {
  return digest_as_bytes(std::as_bytes(std::span(text)));
}

uint32_t block_checksum(std::span<const std::byte> bytes) {
  return static_cast<uint32_t>(digest_as_bytes(bytes).low);
}

BlockGrid::BlockGrid(const Manifest& manifest) : manifest_(manifest) {
  for (const TensorInfo& info : manifest) {
    const int64_t size = info.is_kept ? 0 : info.bytes();
    firsts_.push_back(firsts_.back() + (size + kStoreBlockBytes - 1) / kStoreBlockBytes);
    bytes_ += size;
  }
}

TensorBytes BlockGrid::bytes_of(int64_t block) const {
  const auto tensor =
      static_cast<size_t>(std::ranges::upper_bound(firsts_, block) - firsts_.begin() - 1);
  const int64_t offset = (block - firsts_[tensor]) * kStoreBlockBytes;
  return {tensor, offset, std::min(kStoreBlockBytes, manifest_[tensor].bytes() - offset)};
}

}  // namespace weightsync
