#include "trainer_side/capture/cpu_delta.h"

#include "kernels/cpu/changes.h"

namespace weightsync::trainer_side {

TensorStats DeltaEncoder::capture(const Run& run, const LowRank* update) {
  const int64_t at = std::bit_cast<intptr_t>(run.out) - std::bit_cast<intptr_t>(snapshot_.data());
  const int64_t size = run.count * size_of(run.to);
  if (run.is_scratch || size_of(run.to) < 2 || size == 0 || at < 0 || at >= snapshot_.size())
    return cpu::capture(run, update);
  auto [stat, delta] = cpu::capture_changes(run, update, base_.data() + at, densest_);
  if (!delta || std::ssize(*delta) >= size) return stat;
  CodedChunk span{{.size = size, .at = at}, share_coded(std::move(*delta))};
  const std::lock_guard lock(mutex_);
  spans_.push_back(std::move(span));
  return stat;
}

std::vector<CodedChunk> DeltaEncoder::finish() {
  std::ranges::sort(spans_, {}, &CodedChunk::at);
  return std::move(spans_);
}

}  // namespace weightsync::trainer_side
