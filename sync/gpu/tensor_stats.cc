#include "sync/gpu/tensor_stats.h"

namespace weightsync::gpu {

TensorStats* StatsBuffer::clear(Stream& stream, size_t count) {
  const auto size = static_cast<int64_t>(count * sizeof(TensorStats));
  if (!on_gpu_ || on_gpu_->size() < size || on_gpu_->device().index != stream.device()) {
    on_gpu_.reset();
    on_host_ = pinned(stream.device(), size);
    on_gpu_ = allocate(stream.device(), size);
  }
  count_ = count;
  stream.hold(on_gpu_);
  stream.hold(on_host_);
  stream.zero(on_gpu_->data(), size);
  return reinterpret_cast<TensorStats*>(on_gpu_->data());
}

std::span<const TensorStats> StatsBuffer::fetch(Stream& stream) {
  const std::span found(reinterpret_cast<const TensorStats*>(on_host_->data()), count_);
  stream.copy(on_host_->data(), on_gpu_->data(), static_cast<int64_t>(found.size_bytes()));
  return found;
}

}  // namespace weightsync::gpu
