#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "sync/deadline.h"
#include "sync/fd.h"

namespace weightsync {

/// 128 random bits as text, for keys and for socket names.
std::string random_key();

/// A connected stream. One thread may send while another receives; any may call `shut_down`.
///
/// Whoever dials opens with a key that it was given beforehand, so that a stray connection is never
/// taken for a peer.
class Socket {
 public:
  explicit Socket(Fd fd) : fd_(std::move(fd)) {}

  /// Dials an abstract Unix socket, which only this host's network namespace can reach.
  static Socket dial_local(const std::string& name, const std::string& key, Deadline deadline);
  static Socket dial_tcp(const std::string& host, const std::string& port, const std::string& key,
                         Deadline deadline);

  void send(std::span<const std::byte> head, std::span<const std::byte> body, Deadline deadline);
  void receive(std::span<std::byte> into, Deadline deadline);
  /// Takes what has arrived, and returns its size. It never waits, and leaves errors to `receive`.
  size_t receive_ready(std::span<std::byte> into);

  template <typename T>
  void send_value(const T& value, Deadline deadline) {
    send(std::as_bytes(std::span(&value, 1)), {}, deadline);
  }
  template <typename T>
  T receive_value(Deadline deadline) {
    T value{};
    receive(std::as_writable_bytes(std::span(&value, 1)), deadline);
    return value;
  }

  bool is_local() const;
  /// Has a TCP connection close once its peer's host has been silent for a minute.
  void keep_alive();

  /// Local sockets only.
  void send_descriptor(const Fd& fd, Deadline deadline);
  Fd receive_descriptor(Deadline deadline);
  bool leads_to_same_user() const;

  /// False once either end has closed.
  bool connected() const;
  /// Returns once that is so. It has no deadline, as `shut_down` ends it.
  void await_closing() const;
  /// Fails every call in progress and to come, at both ends.
  void shut_down();

 private:
  Fd fd_;
};

/// Thread-safe. Callers that wait for different keys can share one.
class Listener {
 public:
  static std::shared_ptr<Listener> local(const std::string& name = "weightsync-" + random_key());
  /// Port 0 picks one.
  static std::shared_ptr<Listener> tcp(const std::string& host, int port = 0);

  Listener(Fd fd, std::string address) : fd_(std::move(fd)), address_(std::move(address)) {}

  /// The name of a local socket, or a TCP port.
  const std::string& address() const { return address_; }

  /// The next connection that opens with `key`. One that says nothing holds up no other.
  Socket accept(const std::string& key, Deadline deadline);
  /// Empties the system's queue of connections, which strangers may have filled.
  void sweep() { find(""); }

 private:
  Fd find(const std::string& key);

  Fd fd_;
  std::string address_;
  std::mutex mutex_;
  std::deque<Fd> unclaimed_;  // the oldest first
};

/// One of the host's numeric addresses. A loopback one comes first, and then one of IPv4.
std::string numeric_address(const std::string& host);
/// Those by which another host may reach this one: of IPv4 first, and of no loopback or link.
std::vector<std::string> own_addresses();
bool is_loopback(std::string_view numeric);

}  // namespace weightsync
