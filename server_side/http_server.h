// The receiver's routes over HTTP. It listens on loopback only, as nothing authenticates a caller.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "sync/address.h"

namespace weightsync {

class Receiver;

struct Reply {
  int status = 200;
  std::string body;  // JSON
  /// If set, the reply is instead a stream of server-sent events, until this returns nothing.
  std::function<std::optional<std::string>()> events;
};

/// An engine's own routes on the same port. Returns nothing for a route that it does not have.
using ExtraRoutes = std::function<std::optional<Reply>(
    const std::string& method, const std::string& path, const std::string& body)>;

/// The address with its host made numeric. Throws unless it is a loopback one.
Address require_loopback(const Address& address);

class HttpServer {
 public:
  HttpServer(Receiver& receiver, const Address& address, ExtraRoutes extra);
  /// Waits for the requests in progress: close the receiver first.
  ~HttpServer();

  /// With the port that was picked, if it was 0.
  const Address& address() const { return address_; }

 private:
  struct Running;
  Address address_;
  std::unique_ptr<Running> running_;
};

}  // namespace weightsync
