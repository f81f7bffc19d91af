#include "sync/gpu/tensor_stats.h"

namespace weightsync::gpu {

Tally* Tallies::clear(Stream& stream, size_t count) {
  const auto size = static_cast<int64_t>(count * sizeof(Tally));
  if (!on_card_ || on_card_->size() < size || on_card_->device().index != stream.device()) {
    on_card_.reset();
    on_host_ = pinned(stream.device(), size);
    on_card_ = allocate(stream.device(), size);
  }
  count_ = count;
  stream.hold(on_card_);
  stream.hold(on_host_);
  stream.zero(on_card_->data(), size);
  return reinterpret_cast<Tally*>(on_card_->data());
}

std::span<const Tally> Tallies::fetch(Stream& stream) {
  const std::span found(reinterpret_cast<const Tally*>(on_host_->data()), count_);
  stream.copy(on_host_->data(), on_card_->data(), static_cast<int64_t>(found.size_bytes()));
  return found;
}

}  // namespace weightsync::gpu
