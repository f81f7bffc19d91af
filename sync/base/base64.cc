#include "sync/base/base64.h"

#include <openssl/evp.h>

#include "sync/base/error.h"

namespace weightsync {

std::string to_base64(std::span<const std::byte> bytes) {
  std::string text((bytes.size() + 2) / 3 * 4, '=');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                  reinterpret_cast<const unsigned char*>(bytes.data()),
                  static_cast<int>(bytes.size()));
  return text;
}

std::vector<std::byte> from_base64(std::string_view text, size_t item_size) {
  std::vector<std::byte> bytes(text.size() / 4 * 3);
  const bool is_valid =
      text.size() % 4 == 0 && EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()),
                                              reinterpret_cast<const unsigned char*>(text.data()),
                                              static_cast<int>(text.size())) == std::ssize(bytes);
  if (is_valid && text.ends_with('=')) bytes.resize(bytes.size() - (text.ends_with("==") ? 2 : 1));
  if (!is_valid || bytes.size() % item_size != 0) throw Error("a block of digests is malformed");
  return bytes;
}

}  // namespace weightsync
