// Who can reach a receiver, and who may use it.
#pragma once

#include "sync/net/address.h"
#include "sync/net/tls.h"
#include "sync/net/token.h"
#include "weightsync/receiver.h"

namespace weightsync::server_side {

class ListenPolicy {
 public:
  /// Refuses an address beyond loopback, unless there is a token or `insecure` is set.
  explicit ListenPolicy(const ReceiverOptions& options);

  const Address& address() const { return address_; }
  const std::string& numeric_host() const { return numeric_host_; }
  /// Returns the address to bind for a port that peers dial at `dialled`. That is a wildcard or
  /// loopback if `listen` is one, or else `dialled` if that is this host's, or else `otherwise`.
  std::string host_to_bind(const std::string& dialled, const std::string& otherwise) const;
  const Token& token() const { return token_; }
  /// Null if nothing is encrypted.
  const std::shared_ptr<const Certificate>& certificate() const { return certificate_; }

  /// With no token and no `insecure`, only this process's user and root may use the control routes.
  /// Returns why the peer of that socket may not, or an empty string.
  std::string why_user_is_barred(int socket) const;
  /// Whether a Host header is acceptable. This prevents DNS rebinding, in which a web page reaches
  /// loopback under a name of its own.
  bool admits_host(std::string_view header) const;

 private:
  Address address_;
  std::string given_host_;
  std::string numeric_host_;
  Token token_;
  bool checks_user_;
  std::shared_ptr<const Certificate> certificate_;
};

}  // namespace weightsync::server_side
