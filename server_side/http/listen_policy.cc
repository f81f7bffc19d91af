#include "server_side/http/listen_policy.h"

#include <array>
#include <climits>
#include <cstring>

#include "sync/base/host_id.h"
#include "sync/net/peer_user.h"
#include "sync/net/socket.h"

namespace weightsync::server_side {
namespace {

bool is_own_name(const std::string& host) {
  return strcasecmp(host_name().c_str(), host.c_str()) == 0;
}

}  // namespace

ListenPolicy::ListenPolicy(const ReceiverOptions& options)
    : address_(Address::parse(options.listen)),
      given_host_(address_.host),
      numeric_host_(numeric_address(address_.host)),
      token_(Token::from(options.token)),
      checks_user_(!token_ && !options.insecure) {
  if (options.certificate.empty() && (address_.is_secure || !options.private_key.empty()))
    throw Error("HTTPS needs a certificate, as a PEM file");
  address_.is_secure = !options.certificate.empty();
  if (address_.is_secure) {
    certificate_ = std::make_shared<Certificate>(options.certificate, options.private_key.empty()
                                                                          ? options.certificate
                                                                          : options.private_key);
  }
  if (is_loopback(numeric_host_)) {
    // Advertise the numeric address, since a caller might resolve "localhost" to the other IP
    // family.
    if (!address_.is_secure) address_.host = numeric_host_;
  } else if (checks_user_) {
    throw Error(cat("cannot listen on ", address_.host,
                    " with no token: anyone who reached it could replace the weights. Set "
                    "WEIGHTSYNC_TOKEN on both sides, or on a network that you trust, insecure"));
  }
}

std::string ListenPolicy::host_to_bind(const std::string& dialled,
                                       const std::string& otherwise) const {
  if (is_wildcard(numeric_host_) || is_loopback(numeric_host_)) return numeric_host_;
  try {
    const std::string numeric = numeric_address(dialled);
    return std::ranges::count(own_addresses(), numeric) > 0 ? numeric : otherwise;
  } catch (const ConnectionRefused&) {
    return otherwise;  // only other hosts know that name
  }
}

std::string ListenPolicy::why_user_is_barred(int socket) const {
  if (!checks_user_) return "";
  const std::optional<uid_t> user = peer_user(socket);
  if (user == geteuid() || user == uid_t{0}) return "";
  return cat("with no token, only the engine's own user (", geteuid(),
             ") and root may call it, and ",
             user ? cat("this call is from user ", *user)
                  : "the kernel does not say which user this call is from",
             ". Set WEIGHTSYNC_TOKEN on both sides");
}

bool ListenPolicy::admits_host(std::string_view header) const {
  if (!is_loopback(numeric_host_) || header.empty()) return true;
  try {
    const std::string host = Address::parse(cat("http://", header)).host;
    return is_numeric_host(host) || host == "localhost" || host == given_host_ || is_own_name(host);
  } catch (const Error&) {
    return false;
  }
}

}  // namespace weightsync::server_side
