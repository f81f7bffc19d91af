#include "sync/delivery/payload.h"

namespace weightsync {

SlotContents EnginePayload::basis_of(size_t tensor) const {
  const size_t source = link_.planned.match.sources[tensor];
  if (!may_have_deltas_ || in_full_.contains(source)) return SlotContents::kOther;
  const Digest& held = link_.delta_base.get().at(source);
  if (held == held_.digests()[source]) return SlotContents::kSame;
  return held_.delta && held == held_.delta->base.get()[source] ? SlotContents::kBase
                                                                : SlotContents::kOther;
}

EnginePayload::Sizes EnginePayload::pack() {
  const PlannedEngine& engine = link_.planned;
  std::span<const CodedChunk> spans;
  if (may_have_deltas_) held_.digests();
  if (may_have_deltas_ && held_.delta) spans = held_.delta->spans;
  Sizes sizes;
  splits_.clear();
  for (size_t worker = 0; worker < engine.layout.size(); ++worker) {
    const std::vector<Chunk>& chunks = link_.send_plan->chunks[worker];
    const auto basis = [&](size_t slot) { return basis_of(engine.layout[worker][slot].tensor); };
    const DeltaSplit& split = splits_.emplace_back(
        may_have_deltas_ ? split_deltas(chunks, spans, basis) : DeltaSplit{chunks});
    sizes.bytes += split.bytes();
    sizes.deltas += std::ssize(split.deltas);
  }
  return sizes;
}

void EnginePayload::settle(Sizes all) {
  const bool is_compact = is_compact_delta(all.bytes, link_.full_bytes);
  if (all.deltas > 0 && (is_compact || !link_.swaps_in_place)) {
    delta_size_ = {all.bytes, is_compact};
    return;
  }
  may_have_deltas_ = false;
  if (all.deltas > 0) pack();
}

std::vector<Shipment> EnginePayload::ship() {
  std::vector<Shipment> shipments;
  own_bytes_.clear();
  bytes_shipped_ += delta_size_ ? delta_size_->bytes : link_.full_bytes;
  for (DeltaSplit& split : std::exchange(splits_, {})) {
    own_bytes_.push_back(split.bytes());
    shipments.push_back({.snapshot = held_.snapshot,
                         .chunks = std::move(split.raw),
                         .coded_chunks = std::move(split.deltas)});
  }
  return shipments;
}

void EnginePayload::resend(const std::vector<size_t>& tensors) {
  delta_size_.reset();
  may_have_deltas_ = resent_ == 0 && link_.delta_base.valid();
  resent_ += tensors.size();
  const std::vector<size_t>& sources = link_.planned.match.sources;
  for (const size_t tensor : tensors) {
    if (tensor < sources.size()) in_full_.insert(sources[tensor]);
  }
}

}  // namespace weightsync
