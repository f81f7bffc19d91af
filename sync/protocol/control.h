#pragma once

#include <functional>
#include <string>

#include "sync/model/name_match.h"
#include "sync/net/http_client.h"

namespace weightsync {

/// Makes the control call `name` on an engine; the empty name asks for its status. A null body only
/// reads. Throws the engine's error, or why it gave no answer. Safe to call from several threads.
using Control = std::function<Json(const std::string& name, const Json& body, Deadline deadline)>;

/// Some other service has answered.
class NotAReceiver : public Error {
 public:
  explicit NotAReceiver(int status)
      : Error(kEngine, cat("it answered HTTP ", status,
                           ", but not as a weightsync receiver, vLLM or SGLang does. Is this the "
                           "right address?")) {}
};

/// The call or its answer was lost on the way, or took too long.
class Unanswered : public Error {
 public:
  explicit Unanswered(const Error& cause) : Error(cause) {}
};

Control http_control(const Address& address, const Token& token);

/// The answer to the `slots` call, waiting until the deadline for an engine that is starting.
Json await_slots(const Control& control, Deadline deadline);

/// For a call that changes nothing if it is repeated. If it is Unanswered, it is made once more.
/// It throws the first failure if both fail.
Json repeat_if_unanswered(const std::function<Json()>& call);

/// The timeout for whoever is called. It gives up a little before the caller, so that its reason
/// arrives.
double callee_timeout(Deadline deadline);

}  // namespace weightsync
