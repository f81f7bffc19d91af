// A worker's connections to the worker of the same rank in another engine.
#pragma once

#include <future>

#include "sync/protocol/messages.h"
#include "sync/transport/transport.h"

namespace weightsync::server_side {

/// One TCP connection, or one thread, cannot fill a fast link.
constexpr int kPeerConnections = 4;

/// Sends in the background. A failure only closes the connections, after which the peer takes the
/// version from the trainer. Any thread may call `abort`, and one thread at a time the rest.
class PeerSender {
 public:
  /// Dials the first address in the request.
  PeerSender(const DialPeerRequest& request, Device device, Deadline deadline);
  ~PeerSender();
  PeerSender(const PeerSender&) = delete;
  PeerSender& operator=(const PeerSender&) = delete;

  /// Sends the shipment after the earlier ones. All its chunks must come from `more`.
  void send(Shipment shipment, Deadline deadline);
  /// Sends the only shipment of this link, and then closes the link.
  void send_and_close(uint64_t sequence, const Shipment::More& more, double stall_timeout);
  bool is_sending() const;
  /// Waits briefly for the shipments, and closes the link if they have not ended by then.
  void finish_or_abort();
  void abort();

 private:
  void launch(Shipment shipment, Deadline deadline, bool then_closes);
  void run(const Shipment& shipment, Deadline deadline);

  std::vector<std::unique_ptr<Sender>> senders_;
  std::future<void> sending_;
};

}  // namespace weightsync::server_side
