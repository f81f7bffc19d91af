// A client for the native HTTP routes of vLLM and SGLang, and detection of which of the two a
// server is. Thread-safe.
#pragma once

#include <optional>

#include "sync/net/http_client.h"
#include "sync/protocol/version.h"

namespace weightsync {

struct EngineApi {
  Address address;
  Token token;

  /// Returns the JSON answer, or null if the answer is not JSON. Throws the server's error message
  /// unless the status is 200. A null body makes the request a GET.
  Json ask(const std::string& path, const Json& body, Deadline deadline) const;
  /// Like `ask`, but returns null if the status is not 200, as for a missing or forbidden route.
  Json ask_if_there(const std::string& path, const Json& body, Deadline deadline) const;
};

/// Returns the Error for an answer from the route `path` whose status is not 200.
Error error_from_answer(const std::string& path, const HttpAnswer& answer);
/// Returns whether the deadline is over or nearly so, which shows that a failed request timed out.
bool has_passed(Deadline deadline);

/// Returns the string at a JSON pointer, or "" if there is none.
std::string text_at(const Json& json, const char* pointer);

struct EngineIdentity {
  enum Kind : uint8_t { kVllm, kSglang };
  const char* name() const { return kind == kSglang ? "SGLang" : "vLLM"; }

  Kind kind = kVllm;
  std::string release;
  Json info;  // the server's answer to /server_info
  bool has_plugin = false;
};

/// Returns nullopt if the server is neither vLLM nor SGLang. If it is one of them but does not
/// describe itself, throws an error that names the missing flags or key.
std::optional<EngineIdentity> identify(const EngineApi& server, Deadline deadline);

/// Returns 35 for "0.35.1+cpu". Returns nullopt for any other format, such as that of a development
/// build.
std::optional<int> minor_release(const std::string& release);

}  // namespace weightsync
