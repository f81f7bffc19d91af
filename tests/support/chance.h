#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <random>
#include <vector>

#include "kernels/scalar.h"

namespace weightsync {

/// Seeded inputs for property tests.
class Chance {
 public:
  explicit Chance(uint64_t seed) : engine_(seed) {}

  /// Both ends are included.
  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(engine_() % static_cast<uint64_t>(high - low + 1));
  }
  DType castable() { return static_cast<DType>(between(0, 2)); }

  std::vector<std::byte> bytes(int64_t count) {
    std::vector<std::byte> made(count);
    std::ranges::generate(made, [&] { return static_cast<std::byte>(engine_()); });
    return made;
  }
  /// From -1 to 1.
  std::vector<std::byte> numbers(DType dtype, int64_t count) {
    std::vector<std::byte> made(count * size_of(dtype));
    for (int64_t i = 0; i < count; ++i)
      scalar::store(made.data(), dtype, i, static_cast<float>(between(-999999, 999999)) / 1e6F);
    return made;
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace weightsync
