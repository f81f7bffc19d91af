// The interface between the HTTP server and the Coordinator or Worker behind it.
#pragma once

#include "sync/base/deadline.h"
#include "sync/base/json.h"
#include "sync/protocol/version.h"
#include "sync/tensor/manifest.h"

namespace weightsync::server_side {

/// Answers the calls of docs/protocol.md. Thread-safe.
class Service {
 public:
  virtual ~Service() = default;

  virtual bool has_call(const std::string& call, bool with_body) const = 0;
  /// Returns why the weights are invalid, or an empty string while they are valid.
  virtual std::string fault() = 0;
  /// Returns why the engine should get no inference requests, or an empty string if it is ready.
  virtual std::string why_not_ready() { return fault(); }
  /// The most tensors that a call may describe, which limits the size of its body.
  virtual size_t most_tensors() const { return kMostTensors; }

  /// Answers one call. This is the receiving end of a Control.
  Json control(const std::string& call, const Json& body) {
    try {
      return answer(call, body);
    } catch (const Json::exception& error) {
      throw Error(cat("the ", call, " call is malformed: ", error.what()));
    }
  }

 protected:
  virtual Json answer(const std::string& call, const Json& body) = 0;

  static Deadline deadline_in(const Json& body) { return after(body.value("timeout", 60.0)); }
};

}  // namespace weightsync::server_side
