// The rendezvous of an engine's workers, in which each connects to worker 0 once.
#pragma once

#include "server_side/http/listen_policy.h"
#include "sync/collective/group.h"
#include "sync/net/listener.h"

namespace weightsync::server_side {

/// Workers on one host meet over an abstract Unix socket, and must run as one user. Workers on
/// several hosts meet over TCP, with the engine's certificate if it has one, and must know a
/// secret. Each method is collective.
class Rendezvous {
 public:
  /// Connects the workers: through `group` if that is not null, or else by their address or name.
  /// `policy` is null for an engine that does not listen. If a worker has a `refusal`, all throw
  /// it, here or in `exchange`.
  Rendezvous(Workers workers, Group* group, const ListenPolicy* policy, std::exception_ptr refusal);

  /// Not collective. The address from which this worker has reached worker 0, if that is on another
  /// host. Otherwise it is empty.
  const std::string& own_address() const { return own_address_; }

  /// Every worker runs `introduce`, and then worker 0 runs `decide` on the results, in rank order.
  /// Every worker returns the result of `decide`, or throws the first failure.
  Json exchange(const std::function<Json()>& introduce,
                const std::function<Json(const std::vector<Json>&)>& decide);

 private:
  void connect_through(Group& group);
  void connect_by_address();
  void connect_by_name();
  void listen(const std::function<std::shared_ptr<Listener>()>& open);
  Socket dial_tcp(const std::string& host, int port, Deadline deadline) const;
  /// Repeats `dial` while worker 0 is not listening yet.
  void keep_dialling(const std::function<Socket(Deadline)>& dial);

  /// Once all have dialled, each worker says who it is, and worker 0 admits it.
  void ask_for_admission();
  void admit_workers();
  /// Returns why a peer is not one of the engine's workers, or an empty string.
  std::string why_stranger(const Socket& socket, std::string_view secret) const;
  /// On worker 0: sends the message to all admitted workers.
  void tell_all(const Json& message);
  std::string hint() const;

  const Workers workers_;
  const ListenPolicy* policy_;
  const std::exception_ptr refusal_;
  std::string secret_;  // for TCP
  std::string own_address_;
  std::optional<KeyedAcceptor> acceptor_;  // on worker 0, until all are admitted
  /// By rank. Worker 0 has a socket to every other worker, and they have one to worker 0.
  std::map<int, Socket> sockets_;
};

}  // namespace weightsync::server_side
