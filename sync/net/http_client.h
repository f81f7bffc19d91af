// An HTTP client. Any thread may use it.
#pragma once

#include <mutex>

#include "sync/base/deadline.h"
#include "sync/base/json.h"
#include "sync/net/address.h"
#include "sync/net/socket.h"
#include "sync/net/token.h"

namespace weightsync {

/// Nothing listens at the engine's address, which may only mean that it is still starting.
class Unreachable : public Error {
 public:
  explicit Unreachable(const std::string& message) : Error(kEngine, message) {}
};

/// The header in which both sides send the digest of the body, because TCP's checksum misses too
/// many errors. A message without the header is accepted unchecked.
constexpr const char* kDigestHeader = "X-Weightsync-Body-Digest";
std::string digest_of_body(std::string_view body);

struct HttpAnswer {
  int status = 0;
  std::string text;
};

/// The idle connection to one server. After concurrent calls, only the newest stays. Thread-safe.
///
/// A request is never repeated, because it may have taken effect. So a connection is reused only
/// well within the five seconds for which a receiver keeps it open. A sender polls its engines
/// every second, which keeps one connection in use between two versions.
class KeptConnection {
 public:
  std::optional<Socket> take();
  void keep(Socket socket);
  /// Whether the server has ever answered, which shows that the URL has the right scheme.
  bool has_answered() const { return has_answered_; }

 private:
  std::mutex mutex_;
  std::optional<Socket> idle_;
  Deadline expires_;
  std::atomic<bool> has_answered_ = false;
};

/// Sends a POST, or a GET if `body` is null. If there is no answer, throws an error that says why.
/// Without `kept`, the request has a connection of its own.
HttpAnswer http_request(const Address& address, const Token& token, const std::string& path,
                        const Json& body, Deadline deadline, KeptConnection* kept = nullptr);

}  // namespace weightsync
