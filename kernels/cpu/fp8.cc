#include <atomic>

#include "kernels/cpu/float_mode.h"
#include "kernels/cpu/kernels.h"

namespace weightsync::cpu {
namespace {

// Takes the maximum atomically, because other threads may measure other parts of the block.
void raise(uint32_t& total, uint32_t peak) {
  const std::atomic_ref shared(total);
  uint32_t known = shared.load(std::memory_order_relaxed);
  while (known < peak && !shared.compare_exchange_weak(known, peak, std::memory_order_relaxed)) {
  }
}

// Calls visit(block, first element, count) for each segment. It needs no division within a row.
template <typename Visit>
void for_each_segment(const Fp8Work& work, const Visit& visit) {
  for (int64_t at = 0; at < work.count;) {
    const int64_t column = (work.index + work.gaps.distance(0, at)) % work.blocks.columns;
    const int64_t end =
        at + work.gaps.unbroken(at, std::min(work.count - at, work.blocks.columns - column));
    for (auto [block, count] = work.segment(at, end - at); at < end;
         count = std::min(work.blocks.width, end - at)) {
      visit(block++, at, count);
      at += count;
    }
  }
}

}  // namespace

void run(const Fp8Work& work, const InstructionSet& set) {
  const DefaultFloatMode mode;
  const auto* values = reinterpret_cast<const float*>(work.in);
  if (work.kind == Fp8Work::kMeasure) {
    return for_each_segment(work, [&](int64_t block, int64_t at, int64_t count) {
      raise(work.peaks[block], set.peak_of(values + at, count));
    });
  }
  if (work.kind == Fp8Work::kQuantise) {
    return for_each_segment(work, [&](int64_t block, int64_t at, int64_t count) {
      set.quantise(values + at, count, work.multiplier(block), work.out + at);
    });
  }
  for (int64_t i = 0; i < work.count; ++i) scalar::store(work.out, DType::kF32, i, work.scale(i));
}

}  // namespace weightsync::cpu
