// Accepts data connections, and routes each to its owner by the key that it opens with.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>
#include <thread>

#include "sync/net/socket.h"

namespace weightsync {

/// A listening socket whose connections open with a key. Callers that wait for different keys can
/// share one listener, each through a KeyedAcceptor. Thread-safe.
///
/// One thread accepts connections, completes their TLS handshakes, reads their keys, and hands each
/// connection to the KeyedAcceptor that has its key. Until then a connection is *pending*. Pending
/// connections are limited in number and in age, and they never displace a connection that was
/// handed over. If a peer may know the address and the key beforehand, as for a local socket, the
/// thread starts only with the first KeyedAcceptor.
///
/// Only that thread touches pending connections. `mutex_` guards `awaited_keys_` and `failure_`.
class Listener {
 public:
  static std::shared_ptr<Listener> local(const std::string& name = "weightsync-" + random_key());
  /// Port 0 picks a port. With a certificate, every connection is encrypted.
  static std::shared_ptr<Listener> tcp(const std::string& host, int port = 0,
                                       std::shared_ptr<const Certificate> certificate = nullptr);
  /// Like `tcp`, for peers that know the port and the key beforehand.
  static std::shared_ptr<Listener> tcp_for_known_key(
      const std::string& host, int port, std::shared_ptr<const Certificate> certificate);

  Listener(Fd fd, std::string address, std::shared_ptr<const Certificate> certificate)
      : fd_(std::move(fd)), address_(std::move(address)), certificate_(std::move(certificate)) {}
  ~Listener();

  /// Returns the name for Socket::dial_local, or the port for Socket::dial_tcp.
  const std::string& address() const { return address_; }

 private:
  friend class KeyedAcceptor;
  struct AwaitedKey {
    std::string key;
    std::deque<Socket> arrived;
  };
  struct PendingConnection;

  void run();
  void accept_waiting(std::list<PendingConnection>& pending, Clock::time_point polled);
  /// Reads the bytes of the key that have arrived. Returns true if the connection is no longer
  /// pending, because it was handed over or has closed.
  bool advance(PendingConnection& connection);

  const Fd fd_;
  const std::string address_;
  const std::shared_ptr<const Certificate> certificate_;
  std::atomic<bool> is_closing_ = false;
  std::mutex mutex_;
  std::condition_variable has_arrived_;
  std::list<AwaitedKey> awaited_keys_;
  std::string failure_;  // the error of the last `accept`, if it failed
  std::thread thread_;
};

/// Registers a key with a listener, which keeps the connections that open with that key for the
/// lifetime of this object. Construct it before a peer can learn the key. Thread-safe.
class KeyedAcceptor {
 public:
  KeyedAcceptor(std::shared_ptr<Listener> listener, std::string key = random_key());
  ~KeyedAcceptor();
  KeyedAcceptor(const KeyedAcceptor&) = delete;
  KeyedAcceptor& operator=(const KeyedAcceptor&) = delete;

  const std::string& address() const { return listener_->address(); }
  const std::string& key() const { return key_; }

  /// Waits for the next connection that has opened with the key.
  Socket accept(Deadline deadline);

 private:
  const std::shared_ptr<Listener> listener_;
  const std::string key_;
  std::list<Listener::AwaitedKey>::iterator registration_;
};

}  // namespace weightsync
