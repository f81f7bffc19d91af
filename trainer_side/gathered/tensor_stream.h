// Gathers one version as whole tensors, a bucket at a time, for at most one reader on each rank.
#pragma once

#include "trainer_side/capture/full_tensors.h"
#include "trainer_side/capture/snapshot_capture.h"

namespace weightsync::trainer_side {

/// Each gather is a collective. A rank takes part in it through `fill` or `next` while it reads,
/// and through `finish` afterwards. Once a gather has failed, every later call throws that error.
class TensorStream {
 public:
  /// `checked` is in that schema, and has the digests that each bucket is verified against.
  TensorStream(Group& socket_group, Group& trainer, const GlobalModel& global,
               const SharedSchema& schema, const HeldVersion& checked,
               const FullTensors::BucketLimits& limits, double timeout);

  const Manifest& manifest() const { return checked_.manifest(); }
  const Digests& digests() const { return checked_.digests(); }
  Device device() const { return device_; }
  /// The manifest index at which each bucket ends.
  const std::vector<size_t>& ends() const { return ends_; }

  /// Gathers the next bucket into `outs`: one contiguous buffer on `device()` for each tensor.
  void fill(std::span<std::byte* const> outs);
  /// Gathers the next bucket into the stream's own buffer. The views are valid until the next call.
  std::vector<TensorView> next();
  const std::shared_ptr<Memory>& memory() const { return buffer_; }
  /// Collective, and the last call. Takes part in the gathers for as long as any rank is reading.
  void finish();

 private:
  size_t first() const { return done_ == 0 ? 0 : ends_[done_ - 1]; }
  Manifest bucket() const;
  std::vector<TensorView> views_in_buffer();
  /// Collective. Gathers one bucket into the views that `destinations` returns. Returns false if no
  /// rank reads.
  bool gather(bool reads, const std::function<std::vector<TensorView>()>& destinations);
  void verify(const std::vector<TensorView>& views, size_t first);

  Group& socket_group_;
  const HeldVersion& checked_;
  FullTensors tensors_;
  Device device_;
  gpu::Handle stream_;
  double timeout_;  // for each bucket
  std::vector<size_t> ends_;
  size_t done_ = 0;
  std::exception_ptr failure_;  // the same on all ranks
  std::shared_ptr<Memory> buffer_;
  gpu::StatsBuffer stats_;
};

}  // namespace weightsync::trainer_side
