#include "server_side/staging.h"

namespace weightsync::server_side {

Error wrong_digest(const TensorInfo& tensor) {
  return Error(cat(tensor.name(), " does not match the trainer's digest"));
}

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
  const auto first_wrong = [&]() -> const TensorInfo* {
    complete(staged);
    for (size_t i = 0; i < slots_.size(); ++i) {
      if (!digests.at(i).empty() && slots_[i].digest(staged.sums[i]) != digests[i])
        return &slots_[i];
    }
    return nullptr;
  };
  const TensorInfo* wrong = first_wrong();
  if (wrong != nullptr && recover(staged)) wrong = first_wrong();
  if (wrong != nullptr) throw wrong_digest(*wrong);
  return staged;
}

}  // namespace weightsync::server_side
