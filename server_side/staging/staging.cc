#include "server_side/staging/staging.h"

namespace weightsync::server_side {

Error wrong_digest(const TensorInfo& tensor) {
  return Error(cat(tensor.name(), " does not match the trainer's digest"));
}

const TensorInfo* first_wrong(const Manifest& slots, const std::vector<DigestSum>& sums,
                              const Digests& digests) {
  for (size_t i = 0; i < slots.size(); ++i) {
    if (!digests.at(i).empty() && slots[i].digest(sums[i]) != digests[i]) return &slots[i];
  }
  return nullptr;
}

void Staging::take_delta(const Chunk& chunk, int64_t coded_size, const Read& read) {
  if (to_.base.empty()) throw Error("a delta came that was not announced");
  received_.record(chunk);
  edits_.add_delta(chunk, coded_size, read);
}

gpu::SharedEvent Staging::copy(std::span<const Chunk> /*chunks*/,
                               const std::shared_ptr<Memory>& /*from*/,
                               const gpu::Event* /*ready*/) {
  throw Error("a chunk came on a GPU, and the engine has none");
}

std::byte* Staging::destination_of(const Chunk& chunk) {
  if (adopts()) throw Error("a chunk came by copy where a snapshot was to be shared");
  received_.record(chunk);
  *to_.has_written = true;
  return to_.views[chunk.slot].data + chunk.offset;
}

std::vector<ElementRange> Staging::followers() const {
  std::vector<ElementRange> slot_ranges;
  for (size_t i = 0; i < to_.views.size(); ++i) {
    const size_t leader = received_.leaders()[i];
    if (leader != i && slots_[i].count() > 0)
      slot_ranges.push_back({i, 0, slots_[i].count(), to_.views[leader].data});
  }
  return slot_ranges;
}

Staged Staging::verify(const Digests& digests) {
  received_.require_coverage();
  Staged staged{whole_slot_ranges(to_.views), memory(), to_.buffer};
  const auto check = [&] {
    complete(staged);
    return first_wrong(slots_, staged.sums, digests);
  };
  const TensorInfo* wrong = check();
  if (wrong != nullptr && recover(staged)) wrong = check();
  if (wrong != nullptr) throw wrong_digest(*wrong);
  return staged;
}

}  // namespace weightsync::server_side
