// Inference servers that have routes of their own in place of ours. Thread-safe.
#pragma once

#include <optional>

#include "sync/net/http_client.h"
#include "sync/protocol/version.h"

namespace weightsync {

struct EngineApi {
  Address address;
  Token token;

  /// Throws the server's complaint, unless it answers 200. Null for an answer that is not JSON.
  Json ask(const std::string& path, const Json& body, Deadline deadline) const;
  /// Likewise, but null for a route that it does not have or keeps from us.
  Json ask_if_there(const std::string& path, const Json& body, Deadline deadline) const;
};

/// What an answer other than 200 from the route `path` says.
Error complaint(const std::string& path, const HttpAnswer& answer);
/// Whether a request that has failed ran into its deadline.
bool has_passed(Deadline deadline);

/// Empty if no text is at that JSON pointer.
std::string text_at(const Json& json, const char* pointer);

struct EngineIdentity {
  enum Kind : uint8_t { kVllm, kVllmWithPlugin, kSglang };
  Kind kind = kVllm;
  std::string release;
  Json info;  // its answer to /server_info
};

/// Nothing for another service. Throws the flags that a vLLM lacks.
std::optional<EngineIdentity> identify(const EngineApi& server, Deadline deadline);

/// As 35 for "0.35.1+cpu". Nothing for any other form, such as a build between releases.
std::optional<int> minor_release(const std::string& release);

}  // namespace weightsync
