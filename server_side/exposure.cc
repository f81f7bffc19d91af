#include "server_side/exposure.h"

#include <arpa/inet.h>

#include <array>
#include <climits>
#include <cstring>

#include "sync/socket.h"

namespace weightsync::server_side {
namespace {

bool is_numeric(const std::string& host) {
  in6_addr unused{};
  return inet_pton(AF_INET, host.c_str(), &unused) == 1 ||
         inet_pton(AF_INET6, host.c_str(), &unused) == 1;
}

bool is_own_name(const std::string& host) {
  std::array<char, HOST_NAME_MAX + 1> name{};
  return gethostname(name.data(), name.size() - 1) == 0 &&
         strcasecmp(name.data(), host.c_str()) == 0;
}

}  // namespace

Exposure::Exposure(const ReceiverOptions& options)
    : address_(Address::parse(options.listen)),
      given_host_(address_.host),
      numeric_host_(numeric_address(address_.host)),
      token_(Token::from(options.token)),
      certificate_(options.certificate),
      private_key_(options.private_key.empty() ? certificate_ : options.private_key) {
  if (certificate_.empty() && (address_.is_secure || !private_key_.empty()))
    throw Error("HTTPS needs a certificate, as a PEM file");
  address_.is_secure = !certificate_.empty();
  if (is_loopback(numeric_host_)) {
    // A caller might take "localhost" for the other family's.
    if (!address_.is_secure) address_.host = numeric_host_;
  } else if (!token_ && !options.insecure) {
    throw Error(cat("cannot listen on ", address_.host,
                    " with no token: anyone who reached it could replace the weights. Set "
                    "WEIGHTSYNC_TOKEN on both sides, or on a network that you trust, insecure"));
  }
}

bool Exposure::admits_host(std::string_view header) const {
  if (!is_loopback(numeric_host_) || header.empty()) return true;
  try {
    const std::string host = Address::parse(cat("http://", header)).host;
    return is_numeric(host) || host == "localhost" || host == given_host_ || is_own_name(host);
  } catch (const Error&) {
    return false;
  }
}

}  // namespace weightsync::server_side
