// A worker's part in fan-out. Replicas form a chain, in which each worker receives a version from
// the worker of the same rank in its upstream peer, and passes it on to its downstream peer.
//
// Every replica keeps its own session with the trainer, which offers it each version as usual. The
// worker declines that offer once the version has come from its peer. If the peer fails or stalls,
// the worker starts again and accepts the offer. It then ends its shipment downstream early, and
// begins a new one, so that the rest of the chain starts again too and needs nothing from the
// trainer.
#pragma once

#include <mutex>

#include "server_side/fan_out/peer_sender.h"
#include "server_side/staging/staging.h"

namespace weightsync::server_side {

/// The links of one session. Thread-safe, except that `receive`, `finish_forwarding` and `release`
/// exclude each other.
class PeerLinks {
 public:
  /// Listens for an upstream peer, and returns the address that it must dial.
  std::string listen(const Transport& transport, const Endpoint& own);
  /// Takes the connections of the peer that has dialled, which replaces any earlier one.
  void attach(Deadline deadline);
  void set_downstream(std::shared_ptr<PeerSender> downstream);

  /// Receives a version by the update's route, or else from `senders` in that many rounds. `begin`
  /// returns a new, empty staging each time that it is called.
  using Begin = std::function<std::unique_ptr<Staging>()>;
  std::unique_ptr<Staging> receive(TransportReceiver& senders, const UpdateRequest& update,
                                   size_t rounds, const Begin& begin, Deadline deadline);

  /// Returns once nothing reads the last version any more. A peer that is slow loses its link.
  void finish_forwarding();
  /// Restarts the stall timeout, because another worker of this engine has made progress. The
  /// sender may serve only a few workers of the chain's first engine at a time.
  void note_progress(Clock::time_point time) { progress_->note(time); }

  /// These three are as in TransportReceiver.
  bool has_received();
  void release();
  void abort();

 private:
  std::unique_ptr<Staging> receive_from_peer(TransportReceiver& upstream, PeerSender* downstream,
                                             const UpdateRequest& update, const Begin& begin,
                                             Deadline deadline) const;
  std::shared_ptr<TransportReceiver> upstream() const;
  std::shared_ptr<PeerSender> downstream() const;

  const std::shared_ptr<LastProgress> progress_ = std::make_shared<LastProgress>();
  mutable std::mutex mutex_;
  std::shared_ptr<TransportReceiver> listening_;
  std::shared_ptr<TransportReceiver> upstream_;
  std::shared_ptr<PeerSender> downstream_;
};

}  // namespace weightsync::server_side
