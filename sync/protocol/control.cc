#include "sync/protocol/control.h"

#include <thread>

#include "sync/base/interrupt.h"
#include "sync/protocol/calls.h"
#include "sync/protocol/version.h"

namespace weightsync {
namespace {

Json interpret(const HttpAnswer& answer) {
  Json reply;
  try {
    reply = parse_json(answer.text, "the answer");
  } catch (const Error&) {
    throw NotAReceiver(answer.status);
  }
  if (!reply.contains("protocol")) throw NotAReceiver(answer.status);
  if (reply["protocol"] != kProtocolVersion) {
    throw Error(Error::kEngine, cat("it speaks protocol ",
                                    dump_json(reply["protocol"]).substr(0, 20), ", and this side ",
                                    kProtocolVersion, ". Install one weightsync release on both"));
  }
  if (is_error(reply)) throw restated(error_in(reply), "", Error::kEngine);
  return reply;
}

}  // namespace

Control http_control(const Address& address, const Token& token) {
  return [address, token, kept = std::make_shared<KeptConnection>()](
             const std::string& name, const Json& body, Deadline deadline) {
    const std::string path = cat(kWeightsRoute, name.empty() ? "" : "/", name);
    HttpAnswer answer;
    try {
      answer = http_request(address, token, path, body, deadline, kept.get());
    } catch (const Unreachable&) {
      throw;
    } catch (const Error& error) {
      throw Unanswered(error);
    }
    return interpret(answer);
  };
}

SlotsAnswer await_slots(const Control& control, Deadline deadline) {
  constexpr std::chrono::milliseconds kRetry(50);
  while (true) {
    try {
      return ask(control, calls::kSlots, {}, deadline);
    } catch (const Unreachable&) {
      if (Clock::now() + 2 * kRetry >= deadline) throw;
      std::this_thread::sleep_for(kRetry);
      check_interrupt();
    }
  }
}

void repeat_if_unanswered(const std::function<void()>& call) {
  try {
    call();
  } catch (const Unanswered& first) {
    try {
      call();
    } catch (const Error&) {
      throw Unanswered(first);
    }
  }
}

}  // namespace weightsync
