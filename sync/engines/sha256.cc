// SHA-256 as specified in FIPS 180-4.
#include "sync/engines/sha256.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <iomanip>
#include <vector>

#include "sync/base/error.h"

namespace weightsync {
namespace {

using Words = std::array<uint32_t, 64>;
using State = std::array<uint32_t, 8>;

// The first 32 bits of the fractional parts of the first primes' roots.
template <typename Array, typename Root>
Array fractions(const Root& root) {
  Array words{};
  size_t found = 0;
  for (int n = 2; found < words.size(); ++n) {
    int divisor = 2;
    while (n % divisor != 0) ++divisor;
    if (divisor == n) words[found++] = static_cast<uint32_t>(std::ldexp(std::fmod(root(n), 1), 32));
  }
  return words;
}

void compress(State& state, const std::byte* block) {
  static const auto kConstants = fractions<Words>([](double n) { return std::cbrt(n); });
  using std::rotr;
  Words w{};
  for (int i = 0; i < 64; ++i) w[i / 4] = w[i / 4] << 8 | std::to_integer<uint32_t>(block[i]);
  for (int i = 16; i < 64; ++i) {
    w[i] = w[i - 16] + (rotr(w[i - 15], 7) ^ rotr(w[i - 15], 18) ^ w[i - 15] >> 3) + w[i - 7] +
           (rotr(w[i - 2], 17) ^ rotr(w[i - 2], 19) ^ w[i - 2] >> 10);
  }
  State next = state;
  for (int i = 0; i < 64; ++i) {
    const auto [a, b, c, d, e, f, g, h] = next;
    const uint32_t first =
        h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) + kConstants[i] + w[i];
    const uint32_t second = (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (c & (a ^ b)));
    next = {first + second, a, b, c, d + first, e, f, g};
  }
  for (size_t i = 0; i < state.size(); ++i) state[i] += next[i];
}

}  // namespace

std::string sha256(std::span<const std::byte> bytes) {
  std::vector<std::byte> padded((bytes.size() + 8) / 64 * 64 + 64);
  std::ranges::copy(bytes, padded.begin());
  padded[bytes.size()] = std::byte{0x80};
  for (size_t i = 0; i < 8; ++i)
    padded[padded.size() - 1 - i] = static_cast<std::byte>(bytes.size() * 8 >> (8 * i));
  auto state = fractions<State>([](double n) { return std::sqrt(n); });
  for (size_t at = 0; at < padded.size(); at += 64) compress(state, &padded[at]);
  std::string text;
  for (const uint32_t word : state) text += cat(std::hex, std::setfill('0'), std::setw(8), word);
  return text;
}

}  // namespace weightsync
