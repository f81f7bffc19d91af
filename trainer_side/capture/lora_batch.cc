#include "trainer_side/capture/lora_batch.h"

#include "trainer_side/capture/dora_norms.h"

namespace weightsync::trainer_side {

LoraBatch::LoraBatch(const Model& model, const ShardAssignment& assignment, const Group& group,
                     const CapturePlan& plan, VersionSchema::Boundary begin, int64_t limit)
    : assignment_(assignment), group_(group), plan_(plan), begin_(begin), end_(begin) {
  const std::vector<VersionSchema::Boundary>& boundaries = plan.schema->boundaries;
  auto next =
      std::ranges::upper_bound(boundaries, begin.source, {}, &VersionSchema::Boundary::source);
  do {
    for (size_t i = end_.source; i < next->source; ++i) add(model.tensors[i], i);
    end_ = *next++;
  } while (end_.source < plan.end.source && bytes_ + reduced_bytes() < limit);
}

// Most factors need no gathering: FSDP1 stores them next to their weight, and FSDP2 shards b by the
// same rows as the weight.
void LoraBatch::place(const Job& job, const LocalTensor& factor,
                      const std::function<Range(const Range&)>& needed) {
  for (int rank = 0; rank < ranks(); ++rank) {
    const Shard own = shard(job, rank);
    if (own.count == 0) continue;
    const Shard held = assignment_.held(factor, rank);
    if (held.boxes.empty() && held.contains(needed(own))) continue;
    return gather(factor);
  }
}

void LoraBatch::gather(const LocalTensor& factor) {
  const int64_t place = std::exchange(bytes_, align_up(bytes_ + factor.info.bytes()));
  places_[&factor] = place;
  const int64_t size = size_of(factor.info.dtype);
  for (int rank = 0; rank < ranks(); ++rank) {
    for (const CopyRegion& region :
         regions_of(factor.info.shape, assignment_.held_first(factor, rank))) {
      for (int64_t row = 0; row < region.rows(); ++row) {
        gathered_.push_back({&factor, rank, region.local.first + row * region.local.pitch,
                             place + (region.source.first + row * region.source.pitch) * size,
                             region.width() * size});
      }
    }
  }
}

void LoraBatch::add(const ModelTensor& tensor, size_t index) {
  Job& job = jobs_.emplace_back(Job{&tensor, index, assignment_.assigned_shard(index, rank()),
                                    plan_.regions[index - plan_.begin.source], norm_bytes_});
  const VersionSchema& schema = *plan_.schema;
  needs_scratch_ |= tensor.needs_scratch() || tensor.quantised || tensor.sharding.may_have_boxes();
  job.is_plain = tensor.adapters.empty() && tensor.tokens.empty() && !tensor.quantised &&
                 tensor.view.is_contiguous() &&
                 std::ranges::all_of(job.regions, &CopyRegion::is_flat);
  for (const auto& [target, move] : schema.uses[index]) {
    job.is_plain &= !schema.has_scales(target) && !schema.manifest[target].is_kept;
    needs_scratch_ |=
        move != nullptr || schema.has_scales(target) || schema.manifest[target].is_kept;
    if (schema.has_scales(target) && first_peaks_.emplace(target, peaks_).second)
      peaks_ += schema.manifest[target + 1].count();
  }
  norm_bytes_ += trainer_side::norm_bytes(tensor, ranks());
  for (const Adapter& adapter : tensor.adapters) {
    place(job, adapter.a, [&](const Range& shard) {
      return shard.over(adapter.inputs() * adapter.outputs())
          .times(adapter.rank() * adapter.inputs());
    });
    place(job, adapter.b, [&](const Range& shard) {
      return adapter.experts > 1 ? Range{0, adapter.b.info.count()}
                                 : lines_of(adapter, shard).times(adapter.rank());
    });
    if (adapter.magnitude)
      place(job, *adapter.magnitude, [&](const Range& shard) { return lines_of(adapter, shard); });
  }
  for (const Tokens& tokens : tensor.tokens)
    place(job, tokens.rows,
          [&](const Range& /*shard*/) { return Range{0, tokens.rows.info.count()}; });
}

ChunkedGather::Parts LoraBatch::parts(std::byte* factors, const Put& put) const {
  ChunkedGather::Parts parts(ranks());
  for (const GatheredPart& part : gathered_) {
    parts[part.rank].emplace_back(factors + part.at, part.bytes);
    if (part.rank == rank()) put(part.factor->view, part.local, parts[part.rank].back());
  }
  return parts;
}

LoraBatch::Factors LoraBatch::factors_of(const Job& job, const std::byte* gathered) const {
  Factors factors;
  for_each_factor(*job.tensor, [&](const LocalTensor& factor) {
    if (const auto place = places_.find(&factor); place != places_.end()) {
      factors.origins[&factor] = gathered + place->second;
      return;
    }
    const Shard held = assignment_.held(factor, rank());
    std::byte* data = factor.view.data;
    if (!factor.view.is_contiguous()) {
      data = factors.copies.emplace_back(factor.view.count() * size_of(factor.info.dtype)).data();
      factor.view.read(0, factor.view.count(), data);
    }
    factors.origins[&factor] = displaced(data, -held.first, factor.info.dtype);
  });
  return factors;
}

std::vector<LoraBatch> batches_of(const Model& model, const ShardAssignment& assignment,
                                  const Group& group, const CapturePlan& plan, int64_t limit) {
  std::vector<LoraBatch> batches;
  for (auto done = plan.begin; done.source < plan.end.source; done = batches.back().end())
    batches.emplace_back(model, assignment, group, plan, done, limit);
  return batches;
}

}  // namespace weightsync::trainer_side
