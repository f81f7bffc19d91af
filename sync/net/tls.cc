#include "sync/net/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <cstdlib>
#include <mutex>

#include "sync/base/environment.h"
#include "sync/base/error.h"
#include "sync/net/address.h"

namespace weightsync {
namespace {

// A TLS record has at most 16 KiB, so one system call moves several records. Larger buffers
// measured no faster.
constexpr long kTlsBufferBytes = 68 << 10;
// TLS records that carry no data, such as key updates, could keep one read busy forever. So a peer
// has a budget of bytes on the wire: a fixed amount for the handshake, and more for each byte of
// data.
constexpr int64_t kWireBytesAtFirst = 256 << 10;
constexpr int64_t kWireBytesForAByte = 32;

// Returns the reason for OpenSSL's last error. It also empties the thread's error queue, which
// Python's ssl module may share.
std::string openssl_reason() {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  return reason == nullptr ? "the connection was closed" : reason;
}

TlsContext new_context(const SSL_METHOD* method) {
  TlsContext context(SSL_CTX_new(method), SSL_CTX_free);
  if (!context) throw Error(cat("OpenSSL cannot start: ", openssl_reason()));
  SSL_CTX* raw = context.get();
  if (SSL_CTX_get_min_proto_version(raw) < TLS1_2_VERSION)
    SSL_CTX_set_min_proto_version(raw, TLS1_2_VERSION);
  // The first of these is the fastest on a processor with AES instructions.
  SSL_CTX_set_ciphersuites(
      raw, "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256");
  SSL_CTX_set_options(raw, SSL_OP_NO_RENEGOTIATION | SSL_OP_NO_TICKET);
  SSL_CTX_set_num_tickets(raw, 0);
  SSL_CTX_set_session_cache_mode(raw, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_read_ahead(raw, 1);
  SSL_CTX_set_default_read_buffer_len(raw, kTlsBufferBytes);
  return context;
}

// Reading the system's certificate authorities takes tens of milliseconds, so the context is cached
// until their file changes.
TlsContext verifying_context() {
  struct Cache {
    std::mutex mutex;
    std::string source;
    TlsContext context;
  };
  static auto* const kCache = new Cache;  // never freed, as OpenSSL may shut down first
  const std::string user_file = environment_variable("WEIGHTSYNC_CA_FILE");
  const std::string file =
      user_file.empty()
          ? environment_variable(X509_get_default_cert_file_env(), X509_get_default_cert_file())
          : user_file;
  struct stat status{};
  stat(file.c_str(), &status);
  const std::string source = cat(user_file.empty(), file, ":", status.st_ino, ":", status.st_size,
                                 ":", status.st_ctim.tv_sec, ":", status.st_ctim.tv_nsec);
  const std::lock_guard lock(kCache->mutex);
  if (kCache->source == source) return kCache->context;
  TlsContext context = new_context(TLS_client_method());
  SSL_CTX_set_verify(context.get(), SSL_VERIFY_PEER, nullptr);
  if (user_file.empty()) {
    SSL_CTX_set_default_verify_paths(context.get());
  } else if (SSL_CTX_load_verify_locations(context.get(), user_file.c_str(), nullptr) != 1) {
    throw Error(cat("WEIGHTSYNC_CA_FILE holds no certificates (", openssl_reason(),
                    "). It must name a PEM file"));
  }
  kCache->source = source;
  return kCache->context = context;
}

TlsContext context_trusting_only(X509* trusted) {
  TlsContext context = new_context(TLS_client_method());
  // The store is never searched. It only keeps the certificate alive.
  if (X509_STORE_add_cert(SSL_CTX_get_cert_store(context.get()), trusted) != 1)
    throw Error(cat("OpenSSL cannot start: ", openssl_reason()));
  SSL_CTX_set_verify(context.get(), SSL_VERIFY_PEER, nullptr);
  const auto is_trusted = [](X509_STORE_CTX* store, void* certificate) {
    if (X509_cmp(X509_STORE_CTX_get0_cert(store), static_cast<X509*>(certificate)) == 0) return 1;
    X509_STORE_CTX_set_error(store, X509_V_ERR_APPLICATION_VERIFICATION);
    return 0;
  };
  SSL_CTX_set_cert_verify_callback(context.get(), is_trusted, trusted);
  return context;
}

// An older certificate has an IP address in its common name.
bool is_issued_for(X509* certificate, const std::string& host) {
  const bool is_address = is_numeric_host(host);
  return (is_address && X509_check_ip_asc(certificate, host.c_str(), 0) == 1) ||
         X509_check_host(certificate, host.data(), host.size(),
                         is_address ? X509_CHECK_FLAG_NO_WILDCARDS : 0, nullptr) == 1;
}

}  // namespace

Tls::Tls(const TlsContext& context, int socket, bool is_server, std::string host)
    : socket_(socket),
      host_(std::move(host)),
      ssl_(SSL_new(context.get()), SSL_free),
      receive_budget_(kWireBytesAtFirst) {
  std::unique_ptr<BIO, decltype(&BIO_free)> bio(BIO_new(socket_method()), BIO_free);
  std::unique_ptr<BIO, decltype(&BIO_free)> buffer(BIO_new(BIO_f_buffer()), BIO_free);
  if (!ssl_ || !bio || !buffer || BIO_set_write_buffer_size(buffer.get(), kTlsBufferBytes) != 1)
    throw Error(cat("OpenSSL cannot start: ", openssl_reason()));
  BIO_set_data(bio.get(), this);
  BIO_set_init(bio.get(), 1);
  BIO_up_ref(bio.get());  // one reference for reading, and one behind the buffer
  SSL_set0_rbio(ssl_.get(), bio.get());
  SSL_set0_wbio(ssl_.get(), BIO_push(buffer.release(), bio.release()));
  is_server ? SSL_set_accept_state(ssl_.get()) : SSL_set_connect_state(ssl_.get());
  if (!host_.empty() && !is_numeric_host(host_))
    SSL_set_tlsext_host_name(ssl_.get(), host_.c_str());
}

short Tls::handshake() {
  const std::lock_guard lock(mutex_);
  return advance_handshake();
}

IoResult Tls::read(std::span<std::byte> into) {
  const std::lock_guard lock(mutex_);
  if (const short awaits = advance_handshake()) return {0, awaits};
  size_t size = 0;
  ERR_clear_error();
  if (SSL_read_ex(ssl_.get(), into.data(), into.size(), &size) != 1) return stalled_result();
  receive_budget_ += kWireBytesForAByte * static_cast<int64_t>(size);
  return {size};
}

IoResult Tls::write(std::span<const std::byte> bytes, bool more_follows) {
  const std::lock_guard lock(mutex_);
  if (const short awaits = advance_handshake()) return {0, awaits};
  ERR_clear_error();
  size_t size = bytes.size();
  if (!awaits_flush_ && SSL_write_ex(ssl_.get(), bytes.data(), bytes.size(), &size) != 1)
    return stalled_result();
  awaits_flush_ = !more_follows && BIO_flush(SSL_get_wbio(ssl_.get())) != 1;
  if (!awaits_flush_) return {size};
  return is_closed_ ? IoResult{} : IoResult{0, POLLOUT};
}

void Tls::end_writing() {
  const std::lock_guard lock(mutex_);
  if (is_established_ && !has_failed_) SSL_shutdown(ssl_.get());
  ERR_clear_error();
}

short Tls::advance_handshake() {
  if (is_established_) return 0;
  ERR_clear_error();
  const int result = SSL_do_handshake(ssl_.get());
  if (const short awaits = result == 1 ? short{0} : events_to_poll(result)) return awaits;
  const auto refuse = [&](std::string_view why) {
    ERR_clear_error();
    throw Error(cat("its certificate is not trusted, or not for that host (", why,
                    "). Name the file of its authority in WEIGHTSYNC_CA_FILE, and use a host "
                    "name that the certificate has"));
  };
  if (SSL_get_verify_result(ssl_.get()) == X509_V_ERR_APPLICATION_VERIFICATION) {
    ERR_clear_error();
    throw Error("it has another certificate. All of an engine's workers need the same one");
  }
  const long verify_result = host_.empty() ? X509_V_OK : SSL_get_verify_result(ssl_.get());
  if (verify_result != X509_V_OK) refuse(X509_verify_cert_error_string(verify_result));
  if (result != 1)
    throw Error(cat("the TLS handshake failed (", openssl_reason(), "). Is its URL http?"));
  if (!host_.empty()) {
    const auto* chain = SSL_get_peer_cert_chain(ssl_.get());
    if (sk_X509_num(chain) < 1 || !is_issued_for(sk_X509_value(chain, 0), host_))
      refuse(cat("it does not name ", host_));
  }
  is_established_ = true;
  return 0;
}

short Tls::events_to_poll(int result) const {
  const int code = SSL_get_error(ssl_.get(), result);
  if (code == SSL_ERROR_WANT_READ) return POLLIN;
  return code == SSL_ERROR_WANT_WRITE ? POLLOUT : 0;
}

// Returns or throws the reason why a read or a write has moved no bytes.
IoResult Tls::stalled_result() {
  if (const short awaits = events_to_poll(0)) return {0, awaits};
  const bool is_ended = SSL_get_error(ssl_.get(), 0) == SSL_ERROR_ZERO_RETURN;
  has_failed_ |= !is_ended;
  const std::string reason = openssl_reason();
  if (is_ended || is_closed_) return {};
  throw Error(cat("the encrypted connection failed: ", reason));
}

// OpenSSL's own socket BIO would raise SIGPIPE.
const BIO_METHOD* Tls::socket_method() {
  static const BIO_METHOD* const kMethod = [] {
    BIO_METHOD* method = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "weightsync");
    BIO_meth_set_read(method, [](BIO* bio, char* into, int size) {
      auto& self = *static_cast<Tls*>(BIO_get_data(bio));
      const ssize_t moved = self.receive_budget_ > 0 ? recv(self.socket_, into, size, 0) : 0;
      self.receive_budget_ -= std::max<ssize_t>(moved, 0);
      return self.record_io(bio, BIO_FLAGS_READ, moved);
    });
    BIO_meth_set_write(method, [](BIO* bio, const char* bytes, int size) {
      auto& self = *static_cast<Tls*>(BIO_get_data(bio));
      return self.record_io(bio, BIO_FLAGS_WRITE, send(self.socket_, bytes, size, MSG_NOSIGNAL));
    });
    BIO_meth_set_ctrl(method, [](BIO* /*bio*/, int command, long /*number*/, void* /*data*/) {
      return command == BIO_CTRL_FLUSH ? 1L : 0L;
    });
    return method;
  }();
  return kMethod;
}

int Tls::record_io(BIO* bio, int direction, ssize_t moved) {
  const bool may_retry = moved < 0 && (errno == EAGAIN || errno == EINTR);
  BIO_clear_retry_flags(bio);
  if (may_retry) BIO_set_flags(bio, direction | BIO_FLAGS_SHOULD_RETRY);
  is_closed_ |= moved <= 0 && !may_retry;
  return static_cast<int>(moved);
}

Certificate::Certificate(const std::string& chain, const std::string& key)
    : context_(new_context(TLS_server_method())) {
  SSL_CTX* raw = context_.get();
  // By default, OpenSSL would ask the terminal for a password.
  SSL_CTX_set_default_passwd_cb(raw, [](char*, int, int, void*) { return 0; });
  if (SSL_CTX_use_certificate_chain_file(raw, chain.c_str()) == 1 &&
      SSL_CTX_use_PrivateKey_file(raw, key.c_str(), SSL_FILETYPE_PEM) == 1 &&
      SSL_CTX_check_private_key(raw) == 1) {
    peer_context_ = context_trusting_only(SSL_CTX_get0_certificate(raw));
    return;
  }
  ERR_clear_error();
  throw Error(cat("cannot use the certificate ", chain, " with the key ", key,
                  ". They must be PEM files that belong together, with no password"));
}

std::unique_ptr<Tls> tls_client(int socket, const std::string& host) {
  return std::make_unique<Tls>(
      host.empty() ? new_context(TLS_client_method()) : verifying_context(), socket, false, host);
}

}  // namespace weightsync
