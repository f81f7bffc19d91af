// TLS through OpenSSL, for both control calls and data connections.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

namespace weightsync {

/// The outcome of a read or a write that does not wait. If both fields are 0, the peer has closed.
struct IoResult {
  size_t size = 0;
  short awaits = 0;  // if no byte moved: the events to poll for before the next try
};

/// One end of an encrypted connection, over a non-blocking socket that it does not own.
/// Thread-safe. No method waits, and each one also advances an unfinished handshake.
class Tls {
 public:
  virtual ~Tls() = default;

  /// Returns the events to poll for, or 0 once the handshake is complete and the server is
  /// verified.
  virtual short handshake() = 0;
  virtual IoResult read(std::span<std::byte> into) = 0;
  /// After a result that awaits an event, the next call must repeat the same bytes. If
  /// `more_follows`, the end of the bytes may stay in a buffer until the next write.
  virtual IoResult write(std::span<const std::byte> bytes, bool more_follows) = 0;
  /// Tells the peer that no more data follows, unless the socket's send buffer is full.
  virtual void end_writing() = 0;
};

/// A server's certificate chain and private key. Thread-safe.
class Certificate {
 public:
  /// `chain` and `key` are the paths of PEM files.
  static std::shared_ptr<const Certificate> load(const std::string& chain, const std::string& key);
  virtual ~Certificate() = default;

  virtual std::unique_ptr<Tls> serve(int socket) const = 0;
};

/// Creates the client end of a connection. The server's certificate must be for `host`. It must
/// come from an authority in WEIGHTSYNC_CA_FILE, or from one of the system's if that is not set. An
/// empty `host` accepts any certificate.
std::unique_ptr<Tls> tls_client(int socket, const std::string& host);

}  // namespace weightsync
