#include "sync/control.h"

#include <httplib.h>

#include <thread>

#include "sync/protocol.h"

namespace weightsync {
namespace {

Json interpret(int status, const std::string& text) {
  const Error foreign(Error::kEngine,
                      cat("it answered HTTP ", status,
                          ", but not as a weightsync receiver does. Is this the right address?"));
  Json reply;
  try {
    reply = parse_json(text, "the answer");
  } catch (const Error&) {
    throw Error(foreign);
  }
  if (!reply.contains("protocol")) throw Error(foreign);
  if (reply["protocol"] != kProtocolVersion) {
    throw Error(Error::kEngine, cat("it speaks protocol ",
                                    dump_json(reply["protocol"]).substr(0, 20), ", and this side ",
                                    kProtocolVersion, ". Install one weightsync release on both"));
  }
  if (is_error(reply)) throw restated(error_in(reply), "", Error::kEngine);
  return reply;
}

Json call(const Address& address, const Token& token, const std::string& name, const Json& body,
          Deadline deadline) {
  httplib::Client client(address.host, address.port);
  const auto patience = std::chrono::milliseconds(
      1 + static_cast<int64_t>(std::min(seconds_until(deadline), 1e6) * 1000));
  client.set_connection_timeout(patience);
  client.set_read_timeout(patience);
  client.set_write_timeout(patience);
  client.set_tcp_nodelay(true);

  httplib::Request request;
  request.method = body.is_null() ? "GET" : "POST";
  request.path = cat(kWeightsRoute, name.empty() ? "" : "/", name);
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
  if (result) return interpret(result->status, text);
  if (result.error() == httplib::Error::Connection)
    throw Unreachable("cannot connect. Is the engine running there?");
  throw Error(Error::kEngine, seconds_until(deadline) < 0.005
                                  ? "timed out waiting for its answer"
                                  : "the connection was lost before it answered");
}

}  // namespace

Control http_control(const Address& address, const Token& token) {
  return [address, token](const std::string& name, const Json& body, Deadline deadline) {
    return call(address, token, name, body, deadline);
  };
}

Json await_slots(const Control& control, Deadline deadline,
                 const std::function<void()>& check_interrupt) {
  constexpr std::chrono::milliseconds kRetry(50);
  while (true) {
    try {
      return control("slots", nullptr, deadline);
    } catch (const Unreachable&) {
      if (Clock::now() + 2 * kRetry >= deadline) throw;
      std::this_thread::sleep_for(kRetry);
      if (check_interrupt) check_interrupt();
    }
  }
}

double callee_timeout(Deadline deadline) {
  const double left = seconds_until(deadline);
  return left - std::min(left / 10, 1.0);
}

LoadRules load_rules_in(const Json& slots) {
  return {slots.at("prefix"), slots.at("ignored").get<std::vector<std::string>>(),
          conversions_from(slots.at("conversions"))};
}

}  // namespace weightsync
