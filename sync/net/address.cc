#include "sync/net/address.h"

#include <arpa/inet.h>

#include <algorithm>
#include <cctype>
#include <charconv>

#include "sync/base/error.h"

namespace weightsync {

Address Address::parse(std::string_view text) {
  const auto refuse = [&](std::string_view why) {
    return Error(cat("'", text, "' is not an address like http://127.0.0.1:8001: ", why));
  };
  std::string lowered(text);
  std::ranges::transform(lowered, lowered.begin(), [](unsigned char c) { return std::tolower(c); });
  std::string_view rest = lowered;
  const bool is_secure = rest.starts_with("https://");
  const bool has_scheme = is_secure || rest.starts_with("http://");
  if (has_scheme) rest.remove_prefix(is_secure ? 8 : 7);
  if (rest.find("://") != std::string_view::npos) throw refuse("only http and https are supported");
  if (rest.ends_with('/')) rest.remove_suffix(1);
  if (rest.ends_with("/v1")) rest.remove_suffix(3);

  Address address{"", is_secure ? 443 : 80, is_secure};
  const size_t colon = rest.rfind(':');
  if (colon != std::string_view::npos && !rest.ends_with(']')) {
    const char* end = rest.data() + rest.size();
    const auto [stop, failure] = std::from_chars(rest.data() + colon + 1, end, address.port);
    if (failure != std::errc() || stop != end || address.port < 0 || address.port > 65535) {
      throw refuse("it must end in a port from 0 to 65535");
    }
    rest = rest.substr(0, colon);
  } else if (!has_scheme) {
    throw refuse("it has no port");
  }
  const bool bracketed = rest.starts_with('[') && rest.ends_with(']');
  address.host = bracketed ? rest.substr(1, rest.size() - 2) : rest;
  const auto allowed = [&](unsigned char c) {
    return std::isalnum(c) != 0 || c == '.' || c == '-' || c == '_' || (bracketed && c == ':');
  };
  if (address.host.empty() || !std::ranges::all_of(address.host, allowed))
    throw refuse("its host is not valid");
  return address;
}

std::string Address::url() const {
  return cat(is_secure ? "https://" : "http://",
             host.find(':') == std::string::npos ? host : "[" + host + "]", ":", port);
}

bool is_numeric_host(const std::string& host) {
  in6_addr unused{};
  return inet_pton(AF_INET, host.c_str(), &unused) == 1 ||
         inet_pton(AF_INET6, host.c_str(), &unused) == 1;
}

}  // namespace weightsync
