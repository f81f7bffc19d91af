// Which of a worker's chunks travel as deltas, and when that pays. Pure functions.
#pragma once

#include <functional>

#include "trainer_side/capture/cpu_delta.h"

namespace weightsync::trainer_side {

/// Above this share of changed words, a delta is never looked for.
constexpr double kDensestDelta = 0.25;

/// The share below which a delta arrives sooner than the values, at so many bytes a second.
double break_even(double speed);

/// What a worker holds of a slot.
enum class Basis : uint8_t { kOther, kBase, kSame };

struct DeltaSplit {
  std::vector<Chunk> raw;
  std::vector<CodedChunk> deltas;

  int64_t bytes() const;
};

/// What no span covers of a slot with its base goes raw.
DeltaSplit split_deltas(std::span<const Chunk> chunks, std::span<const Delta::Span> spans,
                        const std::function<Basis(size_t slot)>& basis);

}  // namespace weightsync::trainer_side
