#pragma once

#include <cstdlib>
#include <filesystem>

#include "sync/net/socket.h"

namespace weightsync {

/// A certificate for 127.0.0.1, which this process trusts while the object lives. The `openssl`
/// command makes it, and `path` is empty where that is missing.
class TestCertificate {
 public:
  // NOLINTBEGIN(concurrency-mt-unsafe,bugprone-command-processor): no other thread runs yet
  TestCertificate() {
    const std::string file = std::filesystem::temp_directory_path() / random_key();
    const std::string command =
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -keyout - 2>/dev/null >'" +
        file + "'";
    if (std::system(command.c_str()) == 0) path = file;
    setenv("WEIGHTSYNC_CA_FILE", file.c_str(), 1);
  }
  ~TestCertificate() {
    unlink(std::getenv("WEIGHTSYNC_CA_FILE"));
    unsetenv("WEIGHTSYNC_CA_FILE");
  }
  // NOLINTEND(concurrency-mt-unsafe,bugprone-command-processor)

  std::string path;
};

}  // namespace weightsync
