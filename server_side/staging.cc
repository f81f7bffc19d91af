#include "server_side/staging.h"

namespace weightsync::server_side {

std::byte* Staging::destination_of(const Chunk& chunk) {
  if (adopts()) throw Error("a chunk came by copy where a snapshot was to be shared");
  arrivals_.record(chunk);
  has_written_ = true;
  return to_.views[chunk.slot].data + chunk.offset;
}

std::vector<Portion> Staging::followers() const {
  std::vector<Portion> portions;
  for (size_t i = 0; i < to_.views.size(); ++i) {
    const size_t leader = arrivals_.leaders()[i];
    if (leader != i && slots_[i].count() > 0)
      portions.push_back({i, 0, slots_[i].count(), to_.views[leader].data});
  }
  return portions;
}

Staged Staging::verify(const std::vector<std::string>& digests) {
  arrivals_.require_coverage();
  Staged staged{whole_portions(to_.views), memory(), to_.area};
  const auto first_wrong = [&](const std::vector<DigestSum>& sums) -> const TensorInfo* {
    for (size_t i = 0; i < slots_.size(); ++i) {
      if (slots_[i].digest(sums[i]) != digests[i]) return &slots_[i];
    }
    return nullptr;
  };
  const TensorInfo* wrong = first_wrong(complete(staged, false));
  if (wrong != nullptr && adopts()) wrong = first_wrong(complete(staged, true));
  if (wrong != nullptr) throw Error(cat(wrong->name(), " does not match the trainer's digest"));
  return staged;
}

}  // namespace weightsync::server_side
