// The base class of the transports' receivers, which accepts a socket from each sender.
#pragma once

#include "sync/base/error.h"
#include "sync/net/socket.h"
#include "sync/transport/transport.h"

namespace weightsync {

/// Peers on a local socket share memory that either could change, so they must be the same user.
inline void require_same_user(const Socket& socket) {
  if (!socket.leads_to_same_user())
    throw Error("the trainer and the engine run as different users, and so share no memory");
}

/// A receiver with a socket to each sender. A socket that closes shows that its sender has gone.
class SocketReceiver : public TransportReceiver {
 public:
  SocketReceiver(std::shared_ptr<Listener> listener, std::string key)
      : address_(listener->address()),
        acceptor_(std::in_place, std::move(listener), std::move(key)) {}
  ~SocketReceiver() override { abort(); }

  std::string address() const final { return address_; }
  void accept(int senders, Deadline deadline) final {
    if (!acceptor_) throw Error("the senders are already connected");
    while (std::ssize(sockets_) < senders) sockets_.push_back(acceptor_->accept(deadline));
    acceptor_.reset();
    for (Socket& socket : sockets_)
      socket.is_local() ? require_same_user(socket) : socket.keep_alive();
    read_handshakes(deadline);
  }
  bool connected() const final {
    return !sockets_.empty() && std::ranges::all_of(sockets_, &Socket::connected);
  }
  void abort() final {
    for (Socket& socket : sockets_) socket.shut_down();
  }

 protected:
  /// Reads what the senders sent as they dialled, and throws if they cannot be served.
  virtual void read_handshakes(Deadline /*deadline*/) {}
  std::vector<Socket>& sockets() { return sockets_; }

 private:
  std::string address_;
  std::optional<KeyedAcceptor> acceptor_;
  std::vector<Socket> sockets_;
};

}  // namespace weightsync
