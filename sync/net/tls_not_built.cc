// Implements tls.h for builds without OpenSSL. Every use of TLS throws.
#include "sync/base/error.h"
#include "sync/net/tls.h"

namespace weightsync {
namespace {

constexpr const char* kBuiltWithoutTls =
    "HTTPS needs OpenSSL, whose headers were not there when weightsync was built. Install them "
    "(libssl-dev on Debian), and build weightsync again";

}  // namespace

std::shared_ptr<const Certificate> Certificate::load(const std::string& /*chain*/,
                                                     const std::string& /*key*/) {
  throw Error(kBuiltWithoutTls);
}

std::unique_ptr<Tls> tls_client(int /*socket*/, const std::string& /*host*/) {
  throw Error(Error::kEngine, kBuiltWithoutTls);
}

}  // namespace weightsync
