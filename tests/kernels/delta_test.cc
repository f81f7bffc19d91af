// Tests the delta encoding, and the CPU kernels that find changed words.
#include "kernels/delta.h"

#include <gtest/gtest.h>

#include <cstring>

#include "kernels/cpu/changes.h"
#include "tests/support/chance.h"

namespace weightsync::cpu {
namespace {

std::vector<std::byte> coded(const std::vector<Change>& changes) {
  DeltaWriter writer;
  for (const Change& change : changes) writer.add(change);
  return writer.finish();
}

std::optional<std::vector<Change>> decoded(std::span<const std::byte> bytes, int64_t words) {
  std::vector<Change> changes;
  DeltaReader reader(bytes, words);
  for (auto group = reader.next(); !group.empty(); group = reader.next())
    changes.insert(changes.end(), group.begin(), group.end());
  return reader.is_damaged() ? std::nullopt : std::optional(changes);
}

TEST(DeltaCode, HasTheBitsThatTheProtocolGives) {
  EXPECT_TRUE(coded({}).empty());
  // 0, a count of 2; k = 1 as 10000; gap 5 as 001 1, +1 as 1 0; gap 0 as 1 0, -6 as 001 01 1.
  const std::vector expected{std::byte{0x04}, std::byte{0x81}, std::byte{0x8b}, std::byte{0x06}};
  EXPECT_EQ(coded({{5, 1}, {6, 0xfffa}}), expected);
}

TEST(DeltaCode, GivesBackAnyChanges) {
  for (int seed = 0; seed < 300; ++seed) {
    Chance chance(seed);
    std::vector<Change> changes(seed < 8 ? 64 * seed : chance.between(0, 400));
    const int64_t usual = int64_t{1} << chance.between(0, 20);
    int64_t words = 0;
    for (Change& change : changes) {
      words += chance.between(0, chance.between(0, 99) == 0 ? 1 << 26 : usual - 1);
      const int64_t magnitude = chance.between(1, 1 << chance.between(0, 15));
      change = {static_cast<uint32_t>(words++),
                static_cast<uint16_t>(chance.between(0, 1) == 0 ? magnitude : -magnitude)};
    }
    ASSERT_EQ(decoded(coded(changes), words), changes) << "seed " << seed;
    if (words > 0) {
      ASSERT_FALSE(decoded(coded(changes), words - 1)) << "seed " << seed;
    }
  }
}

TEST(DeltaCode, NamesNoWordTwiceOrPastTheEndWhateverItsBytes) {
  size_t seen = 0;
  for (int seed = 0; seed < 5000; ++seed) {
    Chance chance(seed);
    const auto bytes = chance.bytes(chance.between(1, 200));
    const int64_t words = int64_t{1} << chance.between(0, 40);
    DeltaReader reader(bytes, words);
    int64_t last = -1;
    for (auto group = reader.next(); !group.empty(); group = reader.next()) {
      for (const Change& change : group) {
        ASSERT_TRUE(last < change.word && change.word < words) << "seed " << seed;
        last = change.word;
        ++seen;
      }
    }
  }
  EXPECT_GT(seen, 1000);
}

class Changes : public testing::TestWithParam<InstructionSet> {};

INSTANTIATE_TEST_SUITE_P(On, Changes, testing::ValuesIn(instruction_sets()),
                         [](const auto& info) { return std::string(info.param.name); });

TEST_P(Changes, AreFoundByACaptureWithTheSameBitsAndStatsAsAPlainCapture) {
  int given_up = 0;
  for (int seed = 0; seed < 60; ++seed) {
    Chance chance(seed);
    const int64_t rows = chance.between(1, seed % 10 == 1 ? 900 : 60);
    const int64_t columns = chance.between(1, 900);
    const DType from = chance.castable();
    const DType to = chance.castable();
    const auto weight = chance.numbers(from, rows * columns);
    const auto left = chance.numbers(DType::kF32, rows * 2);
    const auto right = chance.numbers(DType::kF32, 2 * columns);
    const LowRank factors{
        {left.data(), DType::kF32, 2, 1}, {right.data(), DType::kF32, columns, 1}, 2, columns, 1};
    const LowRank* update = seed % 2 == 0 ? nullptr : &factors;
    const int64_t first = chance.between(0, rows * columns / 3);
    const int64_t words = (rows * columns - first) * size_of(to) / 2;

    std::vector<uint16_t> expected(words);
    const auto bytes_of = [](auto& held) { return reinterpret_cast<std::byte*>(held.data()); };
    weightsync::Run run{weight.data() + first * size_of(from),
                        from,
                        bytes_of(expected),
                        to,
                        first,
                        rows * columns - first};
    const TensorStats plain = capture(run, update, portable_set());
    std::vector<uint16_t> before = expected;
    std::vector<Change> changes;
    const bool is_dense = seed % 5 == 0;
    for (uint32_t word = 0; word < words; ++word) {
      if (chance.between(0, 99) >= (is_dense ? 90 : 3)) continue;
      changes.push_back({word, static_cast<uint16_t>(chance.between(1, 0xffff))});
      before[word] -= changes.back().difference;
    }

    std::vector<uint16_t> apart(words);
    std::vector<uint16_t>& out = seed % 3 == 0 ? apart : before;
    run.out = bytes_of(out);
    const DeltaResult found = capture_changes(run, update, bytes_of(before), 0.05, GetParam());
    ASSERT_EQ(out, expected) << "seed " << seed;
    ASSERT_EQ(found.stat.sum, plain.sum) << "seed " << seed;
    ASSERT_EQ(found.stat.peak, plain.peak) << "seed " << seed;
    ASSERT_TRUE(found.delta || is_dense) << "seed " << seed;
    if (found.delta) {
      ASSERT_EQ(decoded(*found.delta, words), changes) << "seed " << seed;
    } else {
      ++given_up;
    }
  }
  EXPECT_GT(given_up, 5);
}

}  // namespace
}  // namespace weightsync::cpu
