// Reads a worker's served tensors on the host, wherever they are.
#pragma once

#include <optional>
#include <span>

#include "sync/gpu/memory.h"
#include "sync/gpu/stream.h"
#include "sync/tensor/tensor_view.h"

namespace weightsync::server_side {

/// Reads a range of a tensor's elements into contiguous host memory.
class HostReader {
 public:
  static constexpr int64_t kBufferBytes = 8 << 20;

  /// Returns false for a view that is strided on a GPU.
  static bool can_read(const TensorView& view) {
    return !view.device.is_gpu() || view.is_contiguous();
  }

  /// Reads up to kBufferBytes, which stay valid until the next call. `can_read` must hold.
  std::span<const std::byte> read(const TensorView& view, int64_t first, int64_t count) {
    const int64_t each = size_of(view.dtype);
    const auto size = static_cast<size_t>(count * each);
    if (view.device.is_gpu()) {
      if (!stream_) {
        buffer_ = gpu::pin(view.device.index, buffer_);
        stream_.emplace(view.device.index);
      }
      stream_->hold(buffer_);
      stream_->copy(buffer_->data(), view.data + first * each, count * each);
      stream_->drain(gpu::soon());
    } else if (view.is_contiguous()) {
      return {view.data + first * each, size};
    } else {
      view.read(first, count, buffer_->data());
    }
    return {buffer_->data(), size};
  }

 private:
  std::shared_ptr<Memory> buffer_ = Mapping::anonymous(kBufferBytes);
  std::optional<gpu::Stream> stream_;
};

}  // namespace weightsync::server_side
