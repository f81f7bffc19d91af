// Routes control calls to the receiver behind a URL, which may be inside vLLM or SGLang.
#pragma once

#include "sync/engines/engine_api.h"
#include "sync/protocol/control.h"

namespace weightsync {

/// Thrown for a stock engine, which has no weightsync receiver. Only a trainer can update such an
/// engine, through the engine's native routes.
class IsStock : public Error {
 public:
  explicit IsStock(EngineIdentity identity);
  const EngineIdentity& identity() const { return *identity_; }

 private:
  std::shared_ptr<const EngineIdentity> identity_;
};

/// Returns a Control for a receiver, or for an engine whose plugin runs one. Its calls throw
/// IsStock if the engine is stock. Only a `slots` call, which begins a connection, makes the plugin
/// open its ports. With `serve_as`, it reaches the plugin's receiver for the adapter of that name,
/// and refuses any other engine.
Control engine_control(const Address& address, const Token& token,
                       const std::string& serve_as = "");
/// Like `engine_control`, for a caller that sends no version. None of its calls opens a port.
Control inspection_control(const Address& address, const Token& token);

}  // namespace weightsync
