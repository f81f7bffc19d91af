#pragma once

#include "sync/deadline.h"
#include "sync/json.h"
#include "sync/protocol.h"

namespace weightsync::server_side {

/// What answers the calls of docs/protocol.md. Thread-safe.
class Service {
 public:
  virtual ~Service() = default;

  virtual bool has_call(const std::string& call, bool with_body) const = 0;
  /// Why the weights are not whole; empty while they are.
  virtual std::string fault() = 0;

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
    return {body.at("step"), body.at("incarnation"), body.at("sequence"), body.at("digest")};
  }
};

}  // namespace weightsync::server_side
