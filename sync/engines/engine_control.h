#pragma once

#include "sync/engines/engine_api.h"
#include "sync/protocol/control.h"

namespace weightsync {

/// An engine that has no receiver, so that only a trainer can drive it, over its own routes.
class IsStock : public Error {
 public:
  explicit IsStock(EngineIdentity identity);
  const EngineIdentity& identity() const { return *identity_; }

 private:
  std::shared_ptr<const EngineIdentity> identity_;
};

/// For whatever is behind a URL: a receiver, or a vLLM whose plugin has one. Calls throw IsStock.
/// The plugin opens its ports for a `slots` call, which begins a connection, and for no other.
Control engine_control(const Address& address, const Token& token);
/// Likewise, for a caller that sends no version. None of its calls opens a port.
Control inspection_control(const Address& address, const Token& token);

}  // namespace weightsync
