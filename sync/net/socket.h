#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "sync/base/deadline.h"
#include "sync/base/fd.h"
#include "sync/base/random_key.h"
#include "sync/net/tls.h"

namespace weightsync {

/// A key takes kKeyBytes on the wire, as a random one does. Any other is padded or cut.
std::string key_as_sent(std::string key);

/// It follows the number of a data port that speaks TLS, as in "8002/tls". The engine gives out
/// that text, and so every caller that dials the port encrypts.
constexpr std::string_view kEncryptedPort = "/tls";

/// The host is not known, or it has refused the connection.
class ConnectionRefused : public Error {
 public:
  explicit ConnectionRefused(const Error& cause) : Error(cause) {}
};

/// A connected stream, which may be encrypted. One thread may send while another receives; any may
/// call `shut_down`.
///
/// Whoever dials opens with a key that it was given beforehand, so that a stray connection is never
/// taken for a peer.
class Socket {
 public:
  explicit Socket(Fd fd) : fd_(std::move(fd)) {}

  /// Dials an abstract Unix socket, which only this host's network namespace can reach.
  static Socket dial_local(const std::string& name, const std::string& key, Deadline deadline);
  /// Encrypts if the port says so. `verifies` may be false only for a port on loopback whose number
  /// came from the listener's own process.
  static Socket dial_tcp(const std::string& host, const std::string& port, const std::string& key,
                         Deadline deadline, bool verifies = true);

  /// These three send and expect no key. A TCP connection to a numeric port.
  static Socket connect(const std::string& host, const std::string& port, Deadline deadline);
  /// Runs a client's TLS handshake. `host` is as for `tls_client`.
  void encrypt(const std::string& host, Deadline deadline);
  /// The next connection of a listening socket, if one waits. `certificate` may be null.
  static std::optional<Socket> accept(const Fd& listening, const Certificate* certificate);

  void send(std::span<const std::byte> head, std::span<const std::byte> body, Deadline deadline);
  void receive(std::span<std::byte> into, Deadline deadline);
  /// Waits for at least one byte, and returns their count, or 0 once the peer has closed.
  size_t receive_some(std::span<std::byte> into, Deadline deadline);
  /// One read that does not wait.
  IoResult try_receive(std::span<std::byte> into);
  /// Takes what has arrived, and returns its size. It never waits.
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

  /// For `poll`, and for questions to the kernel.
  int descriptor() const { return fd_.get(); }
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
  /// Tells the peer that nothing more will be sent.
  void end_sending();
  /// Fails every call in progress and to come, at both ends.
  void shut_down();

 private:
  Fd fd_;
  std::unique_ptr<Tls> tls_;
};

/// Listens on an abstract Unix socket.
Fd listen_local(const std::string& name);
/// Port 0 picks a port. On failure, it returns no descriptor and sets errno.
Fd listen_tcp(const std::string& host, int port);
int port_of(const Fd& listening);

/// One of the host's numeric addresses. A loopback one comes first, and then one of IPv4.
std::string numeric_address(const std::string& host);
/// Those by which another host may reach this one: of IPv4 first, and of no loopback or link.
std::vector<std::string> own_addresses();
bool is_loopback(std::string_view numeric);

}  // namespace weightsync
