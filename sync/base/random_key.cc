#include "sync/base/random_key.h"

#include <unistd.h>

#include <array>

#include "sync/base/error.h"

namespace weightsync {

std::string random_key() {
  std::array<unsigned char, kKeyBytes / 2> bytes{};
  if (getentropy(bytes.data(), bytes.size()) != 0) throw system_failure("cannot make a random key");
  std::string key;
  for (const unsigned char byte : bytes) {
    for (const int digit : {byte >> 4, byte & 15}) key += "0123456789abcdef"[digit];
  }
  return key;
}

}  // namespace weightsync
