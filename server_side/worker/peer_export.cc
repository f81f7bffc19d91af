#include "server_side/worker/peer_export.h"

#include "server_side/memory/host_reader.h"

namespace weightsync::server_side {
namespace {

constexpr size_t kMostOffers = 32;

}  // namespace

PeerDownload PeerExport::offer(std::shared_ptr<Listener> listener) {
  auto acceptor = std::make_unique<KeyedAcceptor>(std::move(listener));
  PeerDownload offer{acceptor->address(), acceptor->key()};
  const std::lock_guard lock(mutex_);
  offers_.push_back(std::move(acceptor));
  if (offers_.size() > kMostOffers) offers_.pop_front();
  return offer;
}

void PeerExport::cancel() {
  const std::lock_guard lock(mutex_);
  if (const auto sending = sending_.lock()) sending->raise();
}

void PeerExport::send(const std::string& key, const Manifest& tensors,
                      const std::vector<TensorView>& views, Deadline deadline) {
  std::unique_lock lock(mutex_);
  const auto found = std::ranges::find(offers_, key, &KeyedAcceptor::key);
  if (found == offers_.end()) throw Error("no such download was offered");
  const std::unique_ptr<KeyedAcceptor> acceptor = std::move(*found);
  offers_.erase(found);
  const auto cancelled = std::make_shared<Interrupt>();
  sending_ = cancelled;
  lock.unlock();

  const Interrupt::Scope scope(cancelled.get());
  Socket socket = acceptor->accept(std::min(deadline, after(kGraceSeconds)));
  HostReader reader;
  for (size_t i = 0; i < views.size(); ++i) {
    const TensorView& view = views[i];
    if (!HostReader::can_read(view))
      throw Error(cat(tensors[i].name(), " is strided on a GPU, so this engine cannot be a peer"));
    const int64_t most = HostReader::kBufferBytes / size_of(view.dtype);
    for (int64_t done = 0; done < view.count(); done += most) {
      if (cancelled->is_raised()) throw Error("an update has come meanwhile; try again");
      socket.send({}, reader.read(view, done, std::min(most, view.count() - done)), deadline);
    }
  }
}

}  // namespace weightsync::server_side
