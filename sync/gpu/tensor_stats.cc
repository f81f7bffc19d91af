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

std::vector<DigestSum> StatsBuffer::sums_after(const cuda::Batches& batches, Stream& stream,
                                               Deadline deadline) {
  stream.launch(batches);
  const std::span<const TensorStats> found = fetch(stream);
  stream.drain(deadline);
  std::vector<DigestSum> sums(found.size());
  std::ranges::transform(found, sums.begin(), &TensorStats::sum);
  return sums;
}

std::vector<DigestSum> StatsBuffer::sums_of(const std::vector<TensorView>& views, Device device,
                                            Handle stream, Deadline deadline) {
  if (!device.is_gpu()) return sum_tensors(views);
  Stream queue(device.index, stream);
  cuda::Batches batches;
  TensorStats* stats = clear(queue, views.size());
  for (const TensorView& view : views)
    batches.copy({view.data, view.dtype, nullptr, view.dtype, 0, view.count()}, stats++);
  return sums_after(batches, queue, deadline);
}

}  // namespace weightsync::gpu
