// TLS through OpenSSL, for both control calls and data connections.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <string>

// OpenSSL's types, so that only tls.cc needs its headers.
struct bio_method_st;
struct bio_st;
struct ssl_ctx_st;
struct ssl_st;

namespace weightsync {

using TlsContext = std::shared_ptr<ssl_ctx_st>;

/// The outcome of a read or a write that does not wait. If both fields are 0, the peer has closed.
struct IoResult {
  size_t size = 0;
  short awaits = 0;  // if no byte moved: the events to poll for before the next try
};

/// One end of an encrypted connection, over a non-blocking socket that it does not own.
/// Thread-safe. No method waits, and each one also advances an unfinished handshake. No data moves
/// until the handshake is complete and the peer's certificate has been checked.
class Tls {
 public:
  /// The peer's certificate must name `host`, unless that is empty.
  Tls(const TlsContext& context, int socket, bool is_server, std::string host);

  /// Returns the events to poll for, or 0 once the handshake is complete and the server is
  /// verified.
  short handshake();
  IoResult read(std::span<std::byte> into);
  /// After a result that awaits an event, the next call must repeat the same bytes. If
  /// `more_follows`, the end of the bytes may stay in a buffer until the next write.
  IoResult write(std::span<const std::byte> bytes, bool more_follows);
  /// Tells the peer that no more data follows, unless the socket's send buffer is full.
  void end_writing();

 private:
  short advance_handshake();
  short events_to_poll(int result) const;
  IoResult stalled_result();
  static const bio_method_st* socket_method();
  int record_io(bio_st* bio, int direction, ssize_t moved);

  const int socket_;
  const std::string host_;
  std::mutex mutex_;  // serialises all calls, because an SSL object is not thread-safe
  const std::unique_ptr<ssl_st, void (*)(ssl_st*)> ssl_;
  int64_t receive_budget_;
  bool is_established_ = false;
  bool awaits_flush_ = false;  // the last write is wholly in the buffer, but not yet flushed
  bool is_closed_ = false;
  bool has_failed_ = false;
};

/// A server's certificate chain and private key. Thread-safe.
class Certificate {
 public:
  /// `chain` and `key` are the paths of PEM files.
  Certificate(const std::string& chain, const std::string& key);

  std::unique_ptr<Tls> serve(int socket) const {
    return std::make_unique<Tls>(context_, socket, true, "");
  }
  /// Creates the client end of a connection to a server that must have this same certificate.
  std::unique_ptr<Tls> connect(int socket) const {
    return std::make_unique<Tls>(peer_context_, socket, false, "");
  }

 private:
  TlsContext context_;
  TlsContext peer_context_;
};

/// Creates the client end of a connection. The server's certificate must be for `host`. It must
/// come from an authority in WEIGHTSYNC_CA_FILE, or from one of the system's if that is not set. An
/// empty `host` accepts any certificate.
std::unique_ptr<Tls> tls_client(int socket, const std::string& host);

}  // namespace weightsync
