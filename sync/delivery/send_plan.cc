#include "sync/delivery/send_plan.h"

#include "sync/tensor/region_map.h"

namespace weightsync {
namespace {

// Appends `chunk`, or extends the last chunk if both are contiguous and adjacent.
void add(const Chunk& chunk, std::vector<Chunk>& chunks) {
  if (!chunks.empty()) {
    Chunk& last = chunks.back();
    if (last.slot == chunk.slot && !last.is_spread() && !chunk.is_spread() &&
        last.offset + last.size == chunk.offset && last.end() == chunk.at) {
      last.size += chunk.size;
      return;
    }
  }
  chunks.push_back(chunk);
}

// Adds the chunks where `output` overlaps a slot's slice. After a line that has none of the slice,
// the loop skips ahead to the line of the slice's next element.
void add_overlap(size_t slot, const RegionMap& region_map, const OutputRange& output, int64_t size,
                 std::vector<Chunk>& chunks) {
  const int64_t last = region_map.before(output.end());
  for (int64_t number = 0; number < output.lines; ++number) {
    const OutputRange line = output.line(number, size);
    const int64_t first = region_map.before(line.first);
    if (first == last) return;
    const int64_t count = region_map.before(line.end()) - first;
    if (count == 0)
      number = std::max(
          number, (region_map.stripes(first, 1).front().index - output.first) / output.pitch - 1);
    for (const Stripe& stripe : region_map.stripes(first, count)) {
      const bool is_unbroken = stripe.gaps.unbroken(stripe.first, stripe.count) == stripe.count;
      add({slot, stripe.first * size, stripe.count * size,
           line.at + (stripe.index - line.first) * size,
           is_unbroken ? Gaps() : stripe.gaps.times(size)},
          chunks);
    }
  }
}

void add_overlaps(const PlannedEngine& engine, const Slice& slice, size_t slot,
                  const std::vector<OutputRange>& outputs, Locality host,
                  std::vector<Chunk>& chunks) {
  const TensorInfo& tensor = engine.tensors[slice.tensor];
  const RegionMap region_map(tensor.shape, slice.region);
  for (const OutputRange& output : outputs) {
    if (output.destinations == nullptr || output.destinations->includes(host))
      add_overlap(slot, region_map, output, size_of(tensor.dtype), chunks);
  }
}

// Calls visit(slice, slot index) for each of the worker's slots that receives data.
template <typename Visit>
void for_each_receiving(const PlannedEngine& engine, size_t worker, const Visit& visit) {
  const std::vector<Slice>& slots = engine.layout[worker];
  const std::vector<size_t> leaders = leaders_among(slots, engine.match.leaders);
  for (size_t slot = 0; slot < slots.size(); ++slot) {
    if (leaders[slot] == slot && !engine.match.kept[slots[slot].tensor]) visit(slots[slot], slot);
  }
}

}  // namespace

std::vector<Chunk> chunks_for(const PlannedEngine& engine, size_t worker,
                              const OutputRanges& outputs, Locality host) {
  std::vector<Chunk> chunks;
  for_each_receiving(engine, worker, [&](const Slice& slice, size_t slot) {
    add_overlaps(engine, slice, slot, outputs[engine.match.sources[slice.tensor]], host, chunks);
  });
  return chunks;
}

SendPlan::SendPlan(const PlannedEngine& engine, std::span<const Locality> hosts,
                   std::shared_ptr<const OutputRanges> ranges)
    : outputs(std::move(ranges)) {
  for (size_t worker = 0; worker < engine.layout.size(); ++worker)
    chunks.emplace_back(chunks_for(engine, worker, *outputs, hosts[worker])).shrink_to_fit();
}

BucketSendPlan::BucketSendPlan(const PlannedEngine& engine, size_t worker, Locality host)
    : engine_(engine), worker_(worker), host_(host) {
  for_each_receiving(engine, worker, [&](const Slice& slice, size_t slot) {
    slots_.emplace(engine.match.sources[slice.tensor], slot);
  });
}

std::vector<Chunk> BucketSendPlan::chunks_for(size_t first, const OutputRanges& outputs) const {
  std::vector<Chunk> chunks;
  const auto end = slots_.lower_bound(first + outputs.size());
  for (auto at = slots_.lower_bound(first); at != end; ++at) {
    const auto [source, slot] = *at;
    add_overlaps(engine_, engine_.layout[worker_][slot], slot, outputs[source - first], host_,
                 chunks);
  }
  return chunks;
}

int64_t payload_of(const PlannedEngine& engine) {
  int64_t bytes = 0;
  for (size_t worker = 0; worker < engine.layout.size(); ++worker) {
    for_each_receiving(engine, worker, [&](const Slice& slice, size_t /*slot*/) {
      bytes += element_count(slice.region.extents) * size_of(engine.tensors[slice.tensor].dtype);
    });
  }
  return bytes;
}

}  // namespace weightsync
