#include "server_side/fan_out/peer_sender.h"

#include "sync/base/in_parallel.h"
#include "sync/base/log.h"

namespace weightsync::server_side {

PeerSender::PeerSender(const DialPeerRequest& request, Device device, Deadline deadline) {
  const Transport transport = transport_to_open(request.transport);
  if (!transport.fans_out) throw Error(cat(transport.name, " does not fan out"));
  const DataAddress& peer = request.opened.addresses.at(0);
  const Endpoint own{.host = request.host,
                     .key = request.opened.session,
                     .device = device,
                     .worker_host = peer.host};
  for (int i = 0; i < kPeerConnections; ++i)
    senders_.push_back(transport.dial(own, peer.address, deadline));
}

PeerSender::~PeerSender() {
  abort();
}

void PeerSender::run(const Shipment& shipment, Deadline deadline) {
  in_parallel(senders_.size(), [&](size_t i) {
    try {
      senders_[i]->start(shipment, deadline);
    } catch (const Error&) {
      abort();  // `finish` then fails too, and lets go of the buffer
    }
    try {
      senders_[i]->finish(deadline);
    } catch (const std::exception& error) {
      abort();
      if (dynamic_cast<const DeviceFailure*>(&error) != nullptr)
        log::warning("a version was not passed on: ", error.what());
    }
  });
}

// A future keeps its function, so the function gives up what it has captured.
void PeerSender::launch(Shipment shipment, Deadline deadline, bool then_closes) {
  sending_ = std::async(std::launch::async,
                        [this, earlier = std::move(sending_), shipment = std::move(shipment),
                         deadline, then_closes]() mutable {
                          if (earlier.valid()) earlier.get();
                          run(std::exchange(shipment, {}), deadline);
                          if (then_closes) abort();
                        });
}

void PeerSender::send(Shipment shipment, Deadline deadline) {
  launch(std::move(shipment), deadline, /*then_closes=*/false);
}

void PeerSender::send_and_close(uint64_t sequence, const Shipment::More& more,
                                double stall_timeout) {
  const auto progress = std::make_shared<LastProgress>();
  Shipment shipment{.sequence = sequence,
                    .more = [more, progress](Shipment& to, const std::function<void()>& waiting) {
                      progress->note();
                      return more(to, waiting);
                    }};
  launch(std::move(shipment), after(stall_timeout).renewed_by(progress), /*then_closes=*/true);
}

bool PeerSender::is_sending() const {
  return sending_.valid() && !join(sending_, Clock::now());
}

void PeerSender::finish_or_abort() {
  if (!sending_.valid()) return;
  if (!join(sending_, after(kReplySeconds))) abort();
  sending_.get();
}

void PeerSender::abort() {
  for (const auto& sender : senders_) sender->abort();
}

}  // namespace weightsync::server_side
