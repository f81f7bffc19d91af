#pragma once

#include "sync/base/error.h"
#include "sync/net/socket.h"
#include "sync/transport/transport.h"

namespace weightsync {

/// Over a local socket memory is shared, and either side could change it under the other.
inline void require_same_user(const Socket& socket) {
  if (!socket.leads_to_same_user())
    throw Error("the trainer and the engine run as different users, and so share no memory");
}

/// An inlet with a socket to each sender, whose closing tells that a peer has gone.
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
    greet(deadline);
  }
  bool connected() const final {
    return !sockets_.empty() && std::ranges::all_of(sockets_, &Socket::connected);
  }
  void abort() final {
    for (Socket& socket : sockets_) socket.shut_down();
  }

 protected:
  /// Reads what the senders sent as they dialled, and throws if they cannot be served.
  virtual void greet(Deadline /*deadline*/) {}
  std::vector<Socket>& sockets() { return sockets_; }

 private:
  std::string address_;
  std::optional<KeyedAcceptor> acceptor_;
  std::vector<Socket> sockets_;
};

}  // namespace weightsync
