// An entry of a launch table: a cast that needs no decisions when it runs.
#pragma once

#include "trainer_side/capture/lora_batch.h"

namespace weightsync::trainer_side {

/// One region of a LoraBatch::Job that `is_plain`.
class DirectCast {
 public:
  DirectCast(const LoraBatch& batch, const LoraBatch::Job& job, const CopyRegion& region)
      : address_(&job.tensor->view.data),
        in_(region.local.first * size_of(job.tensor->view.dtype)),
        out_(region.output.at),
        first_(region.output.first),
        count_(region.output.count()),
        target_(static_cast<uint32_t>(region.output.tensor)),
        from_(job.tensor->view.dtype),
        to_(batch.plan().schema->manifest[target_].dtype) {}

  size_t target() const { return target_; }
  /// Returns the run from the tensor's present address. `origin` is as in Workspace.
  Run run(intptr_t origin) const {
    return {*address_ + in_, from_, std::bit_cast<std::byte*>(origin + out_), to_, first_, count_};
  }

 private:
  std::byte* const* address_;
  int64_t in_;
  int64_t out_;
  int64_t first_;
  int64_t count_;
  uint32_t target_;
  DType from_;
  DType to_;
};

}  // namespace weightsync::trainer_side
