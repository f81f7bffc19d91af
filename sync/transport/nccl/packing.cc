#include "sync/transport/nccl/packing.h"

namespace weightsync {

int64_t load_bytes(int senders) {
  // Each load takes two launches, and a host that has queued too many waits for the engine.
  return kRoundBytes / std::min(senders, 2);
}

Packing packing_of(std::vector<Chunk> chunks, int senders) {
  std::ranges::sort(chunks, {}, &Chunk::at);  // the order of the capture
  Packing packing;
  std::vector<Chunk> numbered;  // by their index, in place of their slot
  int64_t size = 0;
  for (const Chunk& chunk : chunks) {
    const int64_t at = align_up(size) + chunk.offset % kAlignment;
    packing.chunks.push_back({chunk.slot, chunk.offset, chunk.size, at});
    numbered.push_back({numbered.size(), 0, chunk.size, at});
    size = at + chunk.size;
  }
  int64_t origin = 0;
  for (const Parcel& parcel : parcels_of(numbered, senders)) {
    if (packing.loads.empty() || parcel.at + parcel.size - origin > load_bytes(senders)) {
      packing.loads.emplace_back();
      origin = parcel.at;
    }
    Packing::Load& load = packing.loads.back();
    load.parcels.push_back({parcel.at - origin, parcel.size});
    for (const Chunk& part : parcel.chunks) {
      const Chunk source = chunks[part.slot].part(part.offset, part.size);
      load.copies.emplace_back(source, parcel.at - origin + part.at);
      load.end = std::max(load.end, source.end());
    }
  }
  return packing;
}

}  // namespace weightsync
