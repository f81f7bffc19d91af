// The address of an engine or a relay, parsed from a URL.
#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace weightsync {

class Certificate;

struct Address {
  std::string host;  // an IPv6 address has no brackets here
  int port = 0;
  bool is_secure = false;
  /// If set, the server must have exactly this certificate, whichever host that names.
  std::shared_ptr<const Certificate> certificate;

  /// Parses "host:port" with or without "http://" or "https://", a trailing slash or "/v1".
  static Address parse(std::string_view text);
  std::string url() const;
};

/// Whether `host` is an IPv4 or IPv6 address, and not a name.
bool is_numeric_host(const std::string& host);

}  // namespace weightsync
