// The interface between the HTTP server and the Coordinator or Worker behind it.
#pragma once

#include "sync/protocol/calls.h"

namespace weightsync::server_side {

/// Answers the calls of docs/protocol.md. Thread-safe.
class Service {
 public:
  virtual ~Service() = default;

  bool has_call(const std::string& call, bool with_body) const {
    return handlers_.contains({call, with_body});
  }
  /// Returns why the weights are invalid, or an empty string while they are valid.
  virtual std::string fault() = 0;
  /// Returns why the engine should get no inference requests, or an empty string if it is ready.
  virtual std::string why_not_ready() { return fault(); }
  /// The most tensors that a call may describe, which limits the size of its body.
  virtual size_t most_tensors() const { return kMostTensors; }

  /// Answers one call. This is the receiving end of a Control.
  Json control(const std::string& call, const Json& body) {
    const auto field = [&](const char* name, auto otherwise) {
      return body.is_null() ? otherwise : body.value(name, otherwise);
    };
    try {
      if (field("protocol", kProtocolVersion) != kProtocolVersion)
        throw Error(cat("the engine speaks protocol ", kProtocolVersion,
                        " only. Install one weightsync release on both sides"));
      return handlers_.at({call, !body.is_null()})(body, after(field("timeout", 60.0)));
    } catch (const Json::exception& error) {
      throw Error(cat("the ", call, " call is malformed: ", error.what()));
    }
  }

 protected:
  /// Has `answer(request, deadline)` answer a call. Only a constructor may call this.
  template <typename Request, typename Answer, typename Function>
  void handle(Call<Request, Answer> call, Function answer) {
    handlers_[{call.name, !call.only_reads}] = [answer](const Json& body, Deadline deadline) {
      return body_of<Answer>(answer(message_in<Request>(body), deadline));
    };
  }

 private:
  std::map<std::pair<std::string, bool>, std::function<Json(const Json&, Deadline)>> handlers_;
};

}  // namespace weightsync::server_side
