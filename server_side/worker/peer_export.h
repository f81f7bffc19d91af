// Sends the served weights to a caller that uses this engine as a peer, to bring another engine up
// to date. Thread-safe.
#pragma once

#include <deque>

#include "sync/base/interrupt.h"
#include "sync/net/listener.h"
#include "sync/protocol/messages.h"
#include "sync/tensor/manifest.h"

namespace weightsync::server_side {

class PeerExport {
 public:
  /// Returns the port that the caller must dial, and the key that it must present.
  PeerDownload offer(std::shared_ptr<Listener> listener);
  /// Sends each tensor's elements, in row-major order, to whoever has dialled with that key.
  void send(const std::string& key, const Manifest& tensors, const std::vector<TensorView>& views,
            Deadline deadline);
  /// Fails the `send` in progress.
  void cancel();

 private:
  std::mutex mutex_;
  std::weak_ptr<Interrupt> sending_;
  std::deque<std::unique_ptr<KeyedAcceptor>> offers_;
};

}  // namespace weightsync::server_side
