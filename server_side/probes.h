// Lets a caller find out which of the engine's data paths it can reach, with no session.
#pragma once

#include <deque>
#include <mutex>

#include "sync/json.h"
#include "sync/listener.h"

namespace weightsync::server_side {

/// Thread-safe.
class Probes {
 public:
  /// Gives a key, the listener's port and a local socket's name, to be dialled.
  Json offer(std::shared_ptr<Listener> tcp);
  /// Whether a connection with that key has come over TCP.
  bool has_arrived(const std::string& key, Deadline deadline);

 private:
  struct Offer {
    std::unique_ptr<Invitation> tcp;
    std::shared_ptr<Listener> local;
  };
  std::mutex mutex_;
  std::deque<Offer> offers_;
};

}  // namespace weightsync::server_side
