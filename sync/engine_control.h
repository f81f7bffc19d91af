#pragma once

#include "sync/control.h"
#include "sync/foreign.h"

namespace weightsync {

/// An engine that has no receiver, so that only a trainer can drive it, over its own routes.
class IsStock : public Error {
 public:
  explicit IsStock(Identity identity);
  const Identity& identity() const { return *identity_; }

 private:
  std::shared_ptr<const Identity> identity_;
};

/// For whatever is behind a URL: a receiver, or a vLLM whose plugin has one. Calls throw IsStock.
Control engine_control(const Address& address, const Token& token);

}  // namespace weightsync
