// One HTTP request. Any thread may make it.
#pragma once

#include "sync/base/deadline.h"
#include "sync/base/json.h"
#include "sync/net/address.h"
#include "sync/net/token.h"

namespace weightsync {

/// Nothing listens at the engine's address, which may only mean that it is still starting.
class Unreachable : public Error {
 public:
  explicit Unreachable(const std::string& message) : Error(kEngine, message) {}
};

/// Both sides send it, as TCP's checksum misses too much. A message that has none is taken as it
/// is.
constexpr const char* kDigestHeader = "X-Weightsync-Digest";
std::string digest_of_body(std::string_view body);

struct HttpAnswer {
  int status = 0;
  std::string text;
};

/// A null body makes it a GET. Throws why there was no answer.
HttpAnswer http_request(const Address& address, const Token& token, const std::string& path,
                        const Json& body, Deadline deadline);

}  // namespace weightsync
