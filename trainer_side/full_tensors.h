#pragma once

#include "trainer_side/capture.h"
#include "trainer_side/gpu_capture.h"
#include "trainer_side/roll_call.h"

namespace weightsync::trainer_side {

/// Gives every rank whole, merged tensors, a few at a time. Values pass as they are, NaN too.
class FullTensors {
 public:
  /// Collective. The model's memory must stay put for as long as this lives.
  FullTensors(Group& group, const Describe& describe, std::optional<DType> dtype);

  const Manifest& manifest() const { return manifest_; }

  /// Collective. Fills contiguous memory with the manifest's tensors, from number `first` on. The
  /// memory is on the model's device. On a GPU, the work goes on `stream`, and is waited for.
  void fill(size_t first, std::span<std::byte* const> outs, gpu::Handle stream, Deadline deadline);

 private:
  Group& group_;
  Roll roll_;
  Deal deal_;
  Manifest manifest_;
  Capturer capturer_;
  GpuCapturer gpu_capturer_;
  gpu::Tallies tallies_;
};

}  // namespace weightsync::trainer_side
