#pragma once

#include <functional>
#include <string>

#include "sync/address.h"
#include "sync/deadline.h"
#include "sync/json.h"
#include "sync/plan.h"
#include "sync/token.h"

namespace weightsync {

/// Makes the control call `name` on an engine; the empty name asks for its status. A null body only
/// reads. Throws the engine's error, or why it gave no answer. Safe to call from several threads.
using Control = std::function<Json(const std::string& name, const Json& body, Deadline deadline)>;

/// Nothing listens at the engine's address, which may only mean that it is still starting.
class Unreachable : public Error {
 public:
  explicit Unreachable(const std::string& message) : Error(kEngine, message) {}
};

Control http_control(const Address& address, const Token& token);

/// The answer to the `slots` call, waiting until the deadline for an engine that is starting.
/// `check_interrupt`, if set, runs between attempts and may throw.
Json await_slots(const Control& control, Deadline deadline,
                 const std::function<void()>& check_interrupt = nullptr);

/// The timeout for whoever is called. It gives up a little before the caller, so that its reason
/// arrives.
double callee_timeout(Deadline deadline);

LoadRules load_rules_in(const Json& slots);

}  // namespace weightsync
