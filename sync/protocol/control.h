// The client side of the control calls that trainers, relays and commands make to an engine.
#pragma once

#include <functional>
#include <string>

#include "sync/model/name_match.h"
#include "sync/net/http_client.h"

namespace weightsync {

/// Makes the control call `name` on an engine. The empty name asks for the engine's status, and a
/// null body makes the call read-only. Throws the engine's error, or the reason why it did not
/// answer. Safe to call from several threads. Use it through `ask` of calls.h.
using Control = std::function<Json(const std::string& name, const Json& body, Deadline deadline)>;

/// Thrown if the service that answered is not a weightsync receiver.
class NotAReceiver : public Error {
 public:
  explicit NotAReceiver(int status)
      : Error(kEngine, cat("it answered HTTP ", status,
                           ", but not as a weightsync receiver, vLLM or SGLang does. Is this the "
                           "right address?")) {}
};

/// Thrown if the call or its answer was lost or timed out. The call may have taken effect.
class Unanswered : public Error {
 public:
  explicit Unanswered(const Error& cause) : Error(cause) {}
};

/// The Control keeps its connections open from one call to the next.
Control http_control(const Address& address, const Token& token);

/// Makes an idempotent call, and retries it once if it throws Unanswered. If both tries fail,
/// throws the first error.
void repeat_if_unanswered(const std::function<void()>& call);

}  // namespace weightsync
