// Pure functions that decide which of a worker's chunks are sent as deltas, and when that pays.
#pragma once

#include <functional>

#include "sync/delivery/held_version.h"

namespace weightsync {

/// If a larger fraction of the words has changed, no delta is computed.
constexpr double kDensestDelta = 0.25;

/// Returns the fraction of changed words below which a delta arrives sooner than the full values,
/// at `speed` bytes a second.
double break_even(double speed);

/// What a worker holds in a slot: unrelated values, the delta's base, or the new values already.
enum class SlotContents : uint8_t { kOther, kBase, kSame };

struct DeltaSplit {
  std::vector<Chunk> raw;
  std::vector<CodedChunk> deltas;

  int64_t bytes() const;
};

/// Splits chunks by their slot's basis. With kOther they are raw, and with kSame they are empty
/// deltas. With kBase, the parts that `spans` cover are deltas, and the rest is raw.
DeltaSplit split_deltas(std::span<const Chunk> chunks, std::span<const CodedChunk> spans,
                        const std::function<SlotContents(size_t slot)>& basis);

}  // namespace weightsync
