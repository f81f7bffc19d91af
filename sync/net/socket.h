// Unix and TCP stream sockets, with deadlines and optional TLS.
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

/// Pads or truncates a key to kKeyBytes, its size on the wire. A random key already has that size.
std::string key_as_sent(std::string key);

/// The suffix of a data port that speaks TLS, as in "8002/tls". The engine gives out its port with
/// the suffix, so every caller that dials the port encrypts.
constexpr std::string_view kEncryptedPort = "/tls";

/// The host is not known, or it has refused the connection.
class ConnectionRefused : public Error {
 public:
  explicit ConnectionRefused(const Error& cause) : Error(cause) {}
};

/// A connected stream, which may be encrypted. One thread may send while another receives, and any
/// thread may call `shut_down`.
///
/// The side that dials first sends a key that it was given beforehand, so that a stray connection
/// is never mistaken for a peer.
class Socket {
 public:
  explicit Socket(Fd fd) : fd_(std::move(fd)) {}

  /// Dials an abstract Unix socket, which only this host's network namespace can reach.
  static Socket dial_local(const std::string& name, const std::string& key, Deadline deadline);
  /// Dials a TCP port, and encrypts if `port` ends in kEncryptedPort. The certificate must name
  /// `certified_host`, which by default is `host`. That may be empty, to accept any certificate,
  /// only for a loopback port whose number came from the listener's own process.
  static Socket dial_tcp(const std::string& host, const std::string& port, const std::string& key,
                         Deadline deadline, const std::optional<std::string>& certified_host = {});

  /// Opens a TCP connection to a numeric port. `connect`, `encrypt` and `accept` exchange no key.
  static Socket connect(const std::string& host, const std::string& port, Deadline deadline);
  /// Runs a client's TLS handshake. `host` is as for `tls_client`.
  void encrypt(const std::string& host, Deadline deadline);
  /// Likewise, but the server must have exactly this certificate.
  void encrypt(const Certificate& certificate, Deadline deadline);
  /// Sends the key that opens a connection to a Listener.
  void send_key(const std::string& key, Deadline deadline);
  /// Accepts a connection if one is waiting, without blocking. `certificate` may be null.
  static std::optional<Socket> accept(const Fd& listening, const Certificate* certificate);

  void send(std::span<const std::byte> head, std::span<const std::byte> body, Deadline deadline);
  void receive(std::span<std::byte> into, Deadline deadline);
  /// Waits for at least one byte, and returns their count, or 0 once the peer has closed.
  size_t receive_some(std::span<std::byte> into, Deadline deadline);
  /// Returns the socket to read next: the first on which bytes arrive, or that closes. It does not
  /// see bytes that an encrypted socket has received already and not yet returned.
  static Socket& await_readable(std::span<Socket* const> sockets, Deadline deadline);
  /// Makes one non-blocking read.
  IoResult try_receive(std::span<std::byte> into);
  /// Reads the bytes that have already arrived, and returns their count. It never blocks.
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

  /// Returns the descriptor, for `poll` and for queries about the socket.
  int descriptor() const { return fd_.get(); }
  bool is_local() const;
  /// Both return the numeric address of one end of a TCP connection.
  std::string own_address() const;
  std::string peer_address() const;
  /// Makes a TCP connection close once the peer's host has been silent for a minute.
  void keep_alive();

  /// The next three methods are for local sockets only.
  void send_descriptor(const Fd& fd, Deadline deadline);
  Fd receive_descriptor(Deadline deadline);
  bool leads_to_same_user() const;

  /// Returns false once either end has closed.
  bool connected() const;
  /// Blocks until either end has closed. It needs no deadline, because `shut_down` wakes it.
  void await_closing() const;
  /// Tells the peer that nothing more will be sent.
  void end_sending();
  /// Makes all current and future calls fail, at both ends.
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

/// Resolves `host` to one numeric address. It prefers loopback, and then IPv4.
std::string numeric_address(const std::string& host);
/// Returns the addresses by which another host may reach this one, IPv4 first. Loopback and
/// link-local addresses are left out.
std::vector<std::string> own_addresses();
bool is_loopback(std::string_view numeric);
inline bool is_wildcard(std::string_view numeric) {
  return numeric == "0.0.0.0" || numeric == "::";
}

}  // namespace weightsync
