#pragma once

#include <string>
#include <string_view>

namespace weightsync {

struct Address {
  std::string host;  // an IPv6 one has no brackets
  int port = 0;
  bool is_secure = false;

  /// Takes "host:port" with or without "http://" or "https://", a trailing slash or "/v1".
  static Address parse(std::string_view text);
  std::string url() const;
};

}  // namespace weightsync
