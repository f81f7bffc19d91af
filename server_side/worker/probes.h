// Lets a caller test which of the engine's data paths it can reach, without a session. The
// listeners exist from the start, so a probe opens no port.
#pragma once

#include <deque>
#include <mutex>

#include "sync/base/json.h"
#include "sync/net/listener.h"

namespace weightsync::server_side {

/// Thread-safe.
class Probes {
 public:
  explicit Probes(std::shared_ptr<Listener> tcp) : tcp_(std::move(tcp)) {}

  /// Returns a key, and the TCP port and the local socket's name to dial with it.
  Json offer();
  /// Whether a connection with that key has come over TCP.
  bool has_arrived(const std::string& key, Deadline deadline);

 private:
  struct Offer {
    std::unique_ptr<KeyedAcceptor> tcp;
    std::unique_ptr<KeyedAcceptor> local;
  };
  const std::shared_ptr<Listener> tcp_;
  const std::shared_ptr<Listener> local_ = Listener::local();
  std::mutex mutex_;
  std::deque<Offer> offers_;
};

}  // namespace weightsync::server_side
