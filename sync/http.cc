#include "sync/http.h"

#include <httplib.h>

#include "sync/protocol.h"

namespace weightsync {

HttpAnswer http_request(const Address& address, const Token& token, const std::string& path,
                        const Json& body, Deadline deadline) {
  httplib::Client client(address.host, address.port);
  const auto patience = std::chrono::milliseconds(
      1 + static_cast<int64_t>(std::min(seconds_until(deadline), 1e6) * 1000));
  client.set_connection_timeout(patience);
  client.set_read_timeout(patience);
  client.set_write_timeout(patience);
  client.set_tcp_nodelay(true);

  httplib::Request request;
  request.method = body.is_null() ? "GET" : "POST";
  request.path = path;
  if (token) request.set_header("Authorization", token.header());
  if (!body.is_null()) {
    request.body = dump_json(body);
    request.set_header("Content-Type", "application/json");
  }
  std::string text;
  request.content_receiver = [&](const char* data, size_t size, uint64_t /*offset*/,
                                 uint64_t /*total*/) {
    text.append(data, size);
    return text.size() <= kLargestControlMessage && Clock::now() < deadline;
  };
  const httplib::Result result = client.send(request);
  if (result) return {result->status, std::move(text)};
  if (result.error() == httplib::Error::Connection)
    throw Unreachable("cannot connect. Is the engine running there?");
  throw Error(Error::kEngine, seconds_until(deadline) < 0.005
                                  ? "timed out waiting for its answer"
                                  : "the connection was lost before it answered");
}

}  // namespace weightsync
