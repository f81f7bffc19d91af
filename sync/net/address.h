// The address of an engine or a relay, parsed from a URL.
#pragma once

#include <string>
#include <string_view>

namespace weightsync {

struct Address {
  std::string host;  // an IPv6 address has no brackets here
  int port = 0;
  bool is_secure = false;

  /// Parses "host:port" with or without "http://" or "https://", a trailing slash or "/v1".
  static Address parse(std::string_view text);
  std::string url() const;
};

/// Whether `host` is an IPv4 or IPv6 address, and not a name.
bool is_numeric_host(const std::string& host);

}  // namespace weightsync
