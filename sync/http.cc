#include "sync/http.h"

#include <fcntl.h>
#include <httplib.h>

#include <csignal>

#include "kernels/digest.h"
#include "sync/fd.h"
#include "sync/interrupt.h"
#include "sync/protocol.h"

namespace weightsync {
namespace {

// The socket of a request on another thread. cpp-httplib's own timeouts are for each read.
class Line {
 public:
  void note(int socket) {
    const std::lock_guard lock(mutex_);
    socket_ = Fd(fcntl(socket, F_DUPFD_CLOEXEC, 0));
  }
  void cut() {
    const std::lock_guard lock(mutex_);
    if (socket_) shutdown(socket_.get(), SHUT_RDWR);
  }

 private:
  std::mutex mutex_;
  Fd socket_;
};

std::unique_ptr<httplib::ClientImpl> client_for(const Address& address) {
  if (!address.is_secure) return std::make_unique<httplib::ClientImpl>(address.host, address.port);
#ifdef CPPHTTPLIB_OPENSSL_SUPPORT
  auto client = std::make_unique<httplib::SSLClient>(address.host, address.port);
  client->enable_server_certificate_verification(true);
  const char* authorities = std::getenv("WEIGHTSYNC_CA_FILE");  // NOLINT(concurrency-mt-unsafe)
  if (authorities != nullptr && *authorities != 0) client->set_ca_cert_path(authorities);
  return client;
#else
  throw Error(Error::kEngine, kBuiltWithoutTls);
#endif
}

[[noreturn]] void explain(httplib::Error error, const Address& address, Deadline deadline) {
  if (error == httplib::Error::Connection)
    throw Unreachable("cannot connect. Is the engine running there?");
  const auto fail = [](const char* why) { throw Error(Error::kEngine, why); };
  if (seconds_until(deadline) < 0.005) fail("timed out waiting for its answer");
  if (error == httplib::Error::SSLServerVerification) {
    fail(
        "its certificate is not trusted, or not for that host. Name the file of its authority in "
        "WEIGHTSYNC_CA_FILE");
  }
  if (error == httplib::Error::SSLLoadingCerts) fail("WEIGHTSYNC_CA_FILE holds no certificates");
  if (error == httplib::Error::SSLConnection) fail("the TLS handshake failed. Is its URL http?");
  throw Error(Error::kEngine, cat("the connection was lost before it answered",
                                  address.is_secure ? "" : ". Should its URL be https?"));
}

}  // namespace

std::string digest_of_body(std::string_view body) {
  return Hasher().add(body).hex();
}

HttpAnswer http_request(const Address& address, const Token& token, const std::string& path,
                        const Json& body, Deadline deadline) {
  Line line;
  const auto client = client_for(address);
  const auto patience = std::chrono::milliseconds(
      1 + static_cast<int64_t>(std::min(seconds_until(deadline), 1e6) * 1000));
  client->set_connection_timeout(patience);
  client->set_read_timeout(patience);
  client->set_write_timeout(patience);
  client->set_tcp_nodelay(true);
  client->set_socket_options([&](int socket) { line.note(socket); });

  httplib::Request request;
  request.method = body.is_null() ? "GET" : "POST";
  request.path = path;
  if (token) request.set_header("Authorization", token.header());
  if (!body.is_null()) {
    request.body = dump_json(body);
    request.set_header("Content-Type", "application/json");
    request.set_header(kDigestHeader, digest_of_body(request.body));
  }
  std::string text;
  request.content_receiver = [&](const char* data, size_t size, uint64_t /*offset*/,
                                 uint64_t /*total*/) {
    text.append(data, size);
    return text.size() <= kLargestControlMessage;
  };
  auto sending = std::async(std::launch::async, [&] {
    sigset_t broken_pipe;  // which OpenSSL's writes do not suppress
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, nullptr);
    return client->send(request);
  });
  for (Deadline by = next_check(deadline); sending.wait_until(by) == std::future_status::timeout;) {
    const bool is_over = Interrupt::is_due() || Clock::now() >= deadline;
    if (is_over) line.cut();
    by = is_over ? after(0.01) : next_check(deadline);
  }
  const httplib::Result result = sending.get();
  if (text.size() > kLargestControlMessage) throw Error(Error::kEngine, "its answer is too large");
  if (!result) {
    check_interrupt();
    explain(result.error(), address, deadline);
  }
  if (result->has_header(kDigestHeader) &&
      result->get_header_value(kDigestHeader) != digest_of_body(text)) {
    throw Error(Error::kEngine, "its answer was damaged on the way");
  }
  return {result->status, std::move(text)};
}

}  // namespace weightsync
