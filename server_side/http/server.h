// The receiver's routes over HTTP, and who may use each.
#pragma once

#include "server_side/http/exchange.h"
#include "server_side/http/listen_policy.h"

namespace weightsync::server_side {

class Service;

/// An engine's own routes on the same port. Returns nothing for a route that it does not have.
using ExtraRoutes = std::function<std::optional<Reply>(
    const std::string& method, const std::string& path, const std::string& body)>;

/// The destructor waits for the requests that are being answered, so close the service first.
class HttpServer {
 public:
  HttpServer(Service& service, const ListenPolicy& listen_policy, ExtraRoutes extra);

  /// The address, with the port that was picked if 0 was given.
  const Address& address() const { return address_; }

 private:
  Address address_;
  std::unique_ptr<Connections> connections_;
};

}  // namespace weightsync::server_side
