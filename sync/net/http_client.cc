#include "sync/net/http_client.h"

#include "kernels/cpu/kernels.h"
#include "kernels/digest.h"
#include "sync/base/interrupt.h"
#include "sync/net/http_stream.h"
#include "sync/net/message_limit.h"
#include "sync/net/socket.h"

namespace weightsync {
namespace {

class StreamClient final : public httplib::ClientImpl {
 public:
  using ClientImpl::ClientImpl;
  using ClientImpl::process_request;
};

void require_time_left(Deadline deadline) {
  check_interrupt();
  if (Clock::now() >= deadline) throw Error(Error::kEngine, "timed out waiting for its answer");
}

Socket connection_to(const Address& address, Deadline deadline) {
  try {
    Socket socket = Socket::connect(address.host, std::to_string(address.port), deadline);
    if (address.certificate) {
      socket.encrypt(*address.certificate, deadline);
    } else if (address.is_secure) {
      socket.encrypt(address.host, deadline);
    }
    return socket;
  } catch (const ConnectionRefused&) {
    throw Unreachable("cannot connect. Is the engine running there?");
  } catch (const Error& error) {
    require_time_left(deadline);
    throw restated(error, "", Error::kEngine);
  }
}

httplib::Request request_of(const Token& token, const std::string& path, const Json& body) {
  httplib::Request request;
  request.method = body.is_null() ? "GET" : "POST";
  request.path = path;
  if (token) request.set_header("Authorization", token.header());
  if (!body.is_null()) {
    request.body = dump_json(body);
    request.set_header("Content-Type", "application/json");
    request.set_header(kDigestHeader, digest_of_body(request.body));
  }
  return request;
}

}  // namespace

std::string digest_of_body(std::string_view body) {
  return cpu::digest_of_bytes(body).hex();
}

std::optional<Socket> KeptConnection::take() {
  const std::lock_guard lock(mutex_);
  std::optional<Socket> socket = std::exchange(idle_, std::nullopt);
  if (socket && Clock::now() >= expires_) socket->shut_down();
  return socket && socket->connected() ? std::move(socket) : std::nullopt;
}

void KeptConnection::keep(Socket socket) {
  has_answered_ = true;
  constexpr double kLongestIdle = 2;  // seconds
  const std::lock_guard lock(mutex_);
  if (idle_) idle_->shut_down();
  idle_ = std::move(socket);
  expires_ = after(kLongestIdle);
}

HttpAnswer http_request(const Address& address, const Token& token, const std::string& path,
                        const Json& body, Deadline deadline, KeptConnection* kept) {
  httplib::Request request = request_of(token, path, body);
  std::optional<Socket> idle = kept != nullptr ? kept->take() : std::nullopt;
  // A caller that is interrupted still sends its request, which may be an `abort`.
  if (idle && Clock::now() >= deadline) require_time_left(deadline);
  Socket socket = idle ? std::move(*idle) : connection_to(address, deadline);
  if (kept != nullptr) request.set_header("Connection", "keep-alive");
  bool can_send = true;
  HttpStream stream([&](std::span<std::byte> into) { return socket.receive_some(into, deadline); },
                    [&](std::span<const std::byte> bytes) {
                      try {
                        if (can_send) socket.send(bytes, {}, deadline);
                      } catch (const Error&) {
                        can_send = false;  // a server that refuses a body may have said why
                      }
                    });
  // After "100 Continue", the real status line counts against this allowance.
  stream.allow(kLongestHeadLine);
  std::string text;
  request.content_receiver = [&](const char* data, size_t size, auto /*offset*/, auto /*total*/) {
    text.append(data, size);
    stream.allow(kLargestHead);
    return std::max(text.size(), stream.bytes_after_head()) <= kLargestControlMessage;
  };
  httplib::Response response;
  httplib::Error error = httplib::Error::Success;
  const bool is_answered = StreamClient(address.host, address.port)
                               .process_request(stream, request, response, kept == nullptr, error);
  const bool is_intact = !response.has_header(kDigestHeader) ||
                         response.get_header_value(kDigestHeader) == digest_of_body(text);
  if (kept != nullptr && is_answered && is_intact && can_send && stream.is_between_messages() &&
      response.get_header_value("Connection") == "keep-alive") {
    kept->keep(std::move(socket));
  } else {
    socket.shut_down();  // a forked child may have a copy of the descriptor
  }
  if (!is_answered || stream.fault() != HttpStream::Fault::kNone) {
    if (error == httplib::Error::Canceled || stream.fault() == HttpStream::Fault::kTooLarge)
      throw Error(Error::kEngine, "its answer is too large");
    require_time_left(deadline);
    const bool is_scheme_right = address.is_secure || (kept != nullptr && kept->has_answered());
    throw Error(Error::kEngine, cat("the connection was lost before it answered",
                                    is_scheme_right ? "" : ". Should its URL be https?"));
  }
  if (!is_intact) throw Error(Error::kEngine, "its answer was damaged on the way");
  return {response.status, std::move(text)};
}

}  // namespace weightsync
