// Who can reach a receiver, and who may use it.
#pragma once

#include "sync/address.h"
#include "sync/token.h"
#include "weightsync/receiver.h"

namespace weightsync::server_side {

class Exposure {
 public:
  /// Refuses an address beyond loopback, unless there is a token or `insecure` is set.
  explicit Exposure(const ReceiverOptions& options);

  const Address& address() const { return address_; }
  const std::string& numeric_host() const { return numeric_host_; }
  const Token& token() const { return token_; }
  /// Both are empty for plain HTTP.
  const std::string& certificate() const { return certificate_; }
  const std::string& private_key() const { return private_key_; }

  /// A web page could reach loopback under a name of its own that it points there.
  bool admits_host(std::string_view header) const;

 private:
  Address address_;
  std::string given_host_;
  std::string numeric_host_;
  Token token_;
  std::string certificate_;
  std::string private_key_;
};

}  // namespace weightsync::server_side
