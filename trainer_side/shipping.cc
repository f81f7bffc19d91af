#include "trainer_side/shipping.h"

namespace weightsync::trainer_side {

std::vector<Chunk> chunks_for(const PlannedEngine& engine, size_t worker,
                              const std::vector<Captured::Piece>& pieces) {
  const std::vector<Slice>& slots = engine.layout[worker];
  const std::vector<size_t> leaders = leaders_among(slots, engine.plan.leaders());
  std::vector<Chunk> chunks;
  for (size_t slot = 0; slot < slots.size(); ++slot) {
    if (leaders[slot] != slot) continue;
    const TensorInfo& tensor = engine.tensors[slots[slot].tensor];
    const Captured::Piece& piece = pieces[engine.plan.sources[slots[slot].tensor]];
    const int64_t size = size_of(tensor.dtype);
    const Cut cut(tensor.shape, slots[slot].region);
    const int64_t first = cut.before(piece.offset / size);
    const int64_t end = cut.before((piece.offset + piece.size) / size);
    for (const Stripe& stripe : cut.stripes(first, end - first)) {
      chunks.push_back({slot, stripe.first * size, stripe.count * size,
                        piece.at + stripe.index * size - piece.offset, stripe.gaps.times(size)});
    }
  }
  return chunks;
}

int64_t payload_of(const PlannedEngine& engine) {
  const std::vector<size_t> of_tensors = engine.plan.leaders();
  int64_t bytes = 0;
  for (const std::vector<Slice>& slots : engine.layout) {
    const std::vector<size_t> leaders = leaders_among(slots, of_tensors);
    for (size_t slot = 0; slot < slots.size(); ++slot) {
      const auto& [tensor, region] = slots[slot];
      if (leaders[slot] == slot)
        bytes += element_count(region.extents) * size_of(engine.tensors[tensor].dtype);
    }
  }
  return bytes;
}

}  // namespace weightsync::trainer_side
