#include "server_side/fan_out/peer_links.h"

#include "server_side/fan_out/forwarding_sink.h"
#include "sync/base/log.h"

// A link that is replaced is destroyed after the lock is released, because that waits for threads.
namespace weightsync::server_side {

// Receives shipments until one is whole. One that is not means that the peer has started again.
std::unique_ptr<Staging> PeerLinks::receive_from_peer(TransportReceiver& upstream,
                                                      PeerSender* downstream,
                                                      const UpdateRequest& update,
                                                      const Begin& begin, Deadline deadline) const {
  const uint64_t sequence = update.version.sequence;
  while (Clock::now() < deadline) {
    std::unique_ptr<Staging> staging = begin();
    ForwardingSink sink(*staging, downstream, sequence, deadline, progress_.get());
    try {
      upstream.receive(sequence, sink, after(update.route.stall_timeout).renewed_by(progress_));
    } catch (const Error&) {
      // The downstream peer has got a whole version too, and would not take another shipment.
      if (!sink.is_whole()) throw;
      sink.settle(deadline);
    }
    if (sink.is_whole()) return staging;
  }
  throw Error("timed out");
}

std::string PeerLinks::listen(const Transport& transport, const Endpoint& own) {
  std::shared_ptr<TransportReceiver> receiver = transport.listen(own);
  const std::lock_guard lock(mutex_);
  listening_.swap(receiver);
  return listening_->address();
}

void PeerLinks::attach(Deadline deadline) {
  std::unique_lock lock(mutex_);
  std::shared_ptr<TransportReceiver> receiver = std::move(listening_);
  lock.unlock();
  if (!receiver) throw Error("no link to a peer was opened");
  receiver->accept(kPeerConnections, deadline);
  receiver->join(deadline);
  const std::lock_guard replacing(mutex_);
  upstream_.swap(receiver);
}

void PeerLinks::set_downstream(std::shared_ptr<PeerSender> downstream) {
  const std::lock_guard lock(mutex_);
  downstream_.swap(downstream);
}

std::shared_ptr<TransportReceiver> PeerLinks::upstream() const {
  const std::lock_guard lock(mutex_);
  return upstream_;
}

std::shared_ptr<PeerSender> PeerLinks::downstream() const {
  const std::lock_guard lock(mutex_);
  return downstream_;
}

std::unique_ptr<Staging> PeerLinks::receive(TransportReceiver& senders, const UpdateRequest& update,
                                            size_t rounds, const Begin& begin, Deadline deadline) {
  const uint64_t sequence = update.version.sequence;
  const std::shared_ptr<TransportReceiver> from =
      update.route.has_upstream() ? upstream() : nullptr;
  const std::shared_ptr<PeerSender> linked = downstream();
  finish_forwarding();
  PeerSender* to = update.route.passes_on ? linked.get() : nullptr;

  std::unique_ptr<Staging> staging;
  try {
    if (from) staging = receive_from_peer(*from, to, update, begin, deadline);
  } catch (const Error& error) {
    from->abort();
    if (senders.connected())
      log::warning("the replica before this one has failed to pass a version on (", error.what(),
                   "), so this engine takes it directly");
  }
  if (staging) {
    senders.decline(sequence, deadline);
    return staging;
  }
  staging = begin();
  std::optional<ForwardingSink> forwarding;
  ChunkSink* sink = staging.get();
  if (to != nullptr) sink = &forwarding.emplace(*staging, to, sequence, deadline);
  for (size_t round = 0; round < rounds; ++round) senders.receive(sequence, *sink, deadline);
  return staging;
}

void PeerLinks::finish_forwarding() {
  if (const std::shared_ptr<PeerSender> linked = downstream()) linked->finish_or_abort();
}

bool PeerLinks::has_received() {
  const std::shared_ptr<TransportReceiver> from = upstream();
  return from && from->has_received();
}

void PeerLinks::release() {
  if (const std::shared_ptr<TransportReceiver> from = upstream()) from->release();
}

void PeerLinks::abort() {
  const std::lock_guard lock(mutex_);
  if (upstream_) upstream_->abort();
  if (downstream_) downstream_->abort();
}

}  // namespace weightsync::server_side
