#include "sync/base/sha256.h"

#include <openssl/sha.h>

#include <array>
#include <iomanip>

#include "sync/base/error.h"

namespace weightsync {

std::string sha256(std::span<const std::byte> bytes) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  const auto* data = reinterpret_cast<const unsigned char*>(bytes.data());
  if (SHA256(data, bytes.size(), digest.data()) == nullptr)
    throw Error("OpenSSL cannot compute SHA-256");
  std::string text;
  for (const int byte : digest) text += cat(std::hex, std::setfill('0'), std::setw(2), byte);
  return text;
}

}  // namespace weightsync
