// One HTTP request and its reply, within limits of size and time. cpp-httplib parses and formats.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "server_side/http/connections.h"

namespace weightsync::server_side {

struct Reply {
  int status = 200;
  std::string body;
  /// If set, the reply is a stream of server-sent events instead, which ends when this returns
  /// nothing.
  std::function<std::optional<std::string>()> events;
  const char* type = "application/json";  // of the body
  std::string allowed_methods;            // with the status 405
};

/// Returns the reply that reports an error.
Reply failure(int status, const std::exception& error);

/// Thrown to answer a request with that status.
class HttpError : public Error {
 public:
  HttpError(int status, const std::string& message) : Error(message), status_(status) {}
  int status() const { return status_; }

 private:
  int status_;
};

/// A request whose head has arrived. Its body is kept only if a route asks for it.
class HttpRequest {
 public:
  virtual ~HttpRequest() = default;

  virtual const std::string& method() const = 0;
  virtual const std::string& path() const = 0;
  virtual std::optional<std::string> header(const char* name) const = 0;
  virtual Connection& connection() = 0;
  /// From now on, the request's memory counts against the budget of Caller::kAdmitted.
  virtual void admit() = 0;
  /// Reads the body, at most once. `largest` includes chunk size lines and trailers. Throws
  /// HttpError.
  virtual std::string read_body(size_t largest) = 0;
  /// Reserves memory that the request needs in addition to its body. Throws HttpError.
  virtual void hold_more(size_t bytes) = 0;
};

/// Returns a connection handler that reads each request, and sends the reply that `route` returns.
std::function<void(Connection&)> http_exchange(std::function<Reply(HttpRequest&)> route);

}  // namespace weightsync::server_side
