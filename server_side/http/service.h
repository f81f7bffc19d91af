#pragma once

#include "sync/base/deadline.h"
#include "sync/base/json.h"
#include "sync/protocol/version.h"
#include "sync/tensor/manifest.h"

namespace weightsync::server_side {

/// What answers the calls of docs/protocol.md. Thread-safe.
class Service {
 public:
  virtual ~Service() = default;

  virtual bool has_call(const std::string& call, bool with_body) const = 0;
  /// Why the weights are not whole; empty while they are.
  virtual std::string fault() = 0;
  /// Why it should get no requests; empty if it may.
  virtual std::string why_not_ready() { return fault(); }
  /// How many tensors a call may be about, which limits its size.
  virtual size_t most_tensors() const { return kMostTensors; }

  /// The far end of a Control.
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
  static Version version_in(const Json& body) {
    return {body.at("step"), origin_in(body), body.at("sequence"), body.at("digest")};
  }
  /// A relay hands a version on under its trainer's name.
  static std::string origin_in(const Json& body) {
    return body.at(body.contains("origin") ? "origin" : "incarnation");
  }
  /// When a commit must have come to an engine that has staged in place.
  static Deadline commit_due(const Json& body, Deadline deadline) {
    return after(seconds_until(deadline) + body.value("linger", 0.0));
  }
};

}  // namespace weightsync::server_side
