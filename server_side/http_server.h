// The receiver's routes over HTTP.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "server_side/exposure.h"

namespace weightsync::server_side {

class Service;

struct Reply {
  int status = 200;
  std::string body;
  /// If set, the reply is instead a stream of server-sent events, until this returns nothing.
  std::function<std::optional<std::string>()> events;
  const char* type = "application/json";  // of the body
};

/// An engine's own routes on the same port. Returns nothing for a route that it does not have.
using ExtraRoutes = std::function<std::optional<Reply>(
    const std::string& method, const std::string& path, const std::string& body)>;

class HttpServer {
 public:
  HttpServer(Service& service, const Exposure& exposure, ExtraRoutes extra);
  /// Waits for the requests in progress: close the service first.
  ~HttpServer();

  /// With the port that was picked, if it was 0.
  const Address& address() const { return address_; }

 private:
  struct Running;
  Address address_;
  std::unique_ptr<Running> running_;
};

}  // namespace weightsync::server_side
