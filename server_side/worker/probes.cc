#include "server_side/worker/probes.h"

namespace weightsync::server_side {

Json Probes::offer() {
  constexpr size_t kMostKept = 8;
  const std::lock_guard lock(mutex_);
  if (offers_.size() == kMostKept) offers_.pop_front();
  const std::string key = random_key();
  const Offer& made = offers_.emplace_back(Offer{std::make_unique<KeyedAcceptor>(tcp_, key),
                                                 std::make_unique<KeyedAcceptor>(local_, key)});
  return {
      {"key", made.tcp->key()}, {"port", made.tcp->address()}, {"socket", made.local->address()}};
}

bool Probes::has_arrived(const std::string& key, Deadline deadline) {
  std::unique_lock lock(mutex_);
  const auto found =
      std::ranges::find(offers_, key, [](const Offer& each) { return each.tcp->key(); });
  if (found == offers_.end()) throw Error("no such probe was offered");
  const Offer offer = std::move(*found);
  offers_.erase(found);
  lock.unlock();
  try {
    offer.tcp->accept(deadline);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace weightsync::server_side
