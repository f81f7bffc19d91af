// One version as whole tensors, gathered a bucket at a time, for at most one reader on each rank.
#pragma once

#include "trainer_side/capture/full_tensors.h"
#include "trainer_side/capture/snapshot_pool.h"

namespace weightsync::trainer_side {

class TensorStream {
 public:
  /// `checked` has the form, and the digests that each bucket is compared with.
  TensorStream(Group& socket_group, Group& trainer, const GlobalModel& global,
               const Captured& checked, const FullTensors::Cutting& cutting, Deadline deadline);

  const Manifest& manifest() const { return checked_.manifest(); }
  const std::vector<std::string>& digests() const { return checked_.digests(); }
  Device device() const { return device_; }
  /// Where in the manifest each bucket ends.
  const std::vector<size_t>& ends() const { return ends_; }

  /// For the reader: fills contiguous memory, on the device, with each tensor of the next bucket.
  void fill(std::span<std::byte* const> outs);
  /// Likewise, but the memory is the feed's own, until the next call.
  std::vector<TensorView> next();
  const std::shared_ptr<Memory>& memory() const { return room_; }
  /// Collective, and last. Helps the other ranks' readers for as long as any is reading.
  void finish();

 private:
  size_t first() const { return done_ == 0 ? 0 : ends_[done_ - 1]; }
  Manifest bucket() const;
  std::vector<TensorView> own_room();
  /// Collective. Returns false if no rank reads.
  bool gather(bool reads, const std::function<std::vector<TensorView>()>& room);
  void verify(const std::vector<TensorView>& views, size_t first);

  Group& socket_group_;
  const Captured& checked_;
  FullTensors tensors_;
  Device device_;
  gpu::Handle stream_;
  Deadline deadline_;
  std::vector<size_t> ends_;
  size_t done_ = 0;
  std::exception_ptr failure_;  // which all ranks have had
  std::shared_ptr<Memory> room_;
  gpu::StatsBuffer stats_;
};

}  // namespace weightsync::trainer_side
