// Checks that the CPU kernels give the same bits however a tensor is split, and on every
// instruction set. These tests need no Python, so they also run on emulated Arm.
// tests/python/model/test_kernels.py checks whole tensors against ATen.
#include "kernels/cpu/kernels.h"

#include <gtest/gtest.h>

#include <atomic>
#include <thread>
#include <utility>

#include "kernels/cpu/parallel.h"
#include "tests/support/chance.h"

namespace weightsync::cpu {
namespace {

class Kernels : public testing::TestWithParam<InstructionSet> {
 protected:
  static DigestSum sum_of(const std::vector<uint16_t>& words) {
    return digest(reinterpret_cast<const std::byte*>(words.data()), DType::kBF16, 0,
                  std::ssize(words), GetParam());
  }
};

INSTANTIATE_TEST_SUITE_P(On, Kernels, testing::ValuesIn(instruction_sets()),
                         [](const auto& info) { return std::string(info.param.name); });

TEST_P(Kernels, PiecesCutAnywhereGiveTheBitsAndDigestOfTheWhole) {
  for (int seed = 0; seed < 200; ++seed) {
    Chance chance(seed);
    const int64_t rows = chance.between(1, 15);
    const int64_t columns = chance.between(1, seed % 10 == 0 ? 2500 : 200);
    const int64_t rank = chance.between(1, 40);
    const DType from = chance.castable();
    const DType to = chance.castable();
    const DType of_factors = chance.castable();
    const auto weight = chance.numbers(from, rows * columns);
    const auto left = chance.numbers(of_factors, rows * rank);
    const auto right = chance.numbers(of_factors, rank * columns);
    const LowRank factors{{left.data(), of_factors, rank, 1},
                          {right.data(), of_factors, columns, 1},
                          rank,
                          columns,
                          0.3F};
    const LowRank* update = seed % 3 == 0 ? nullptr : &factors;

    std::vector<std::byte> expected(rows * columns * size_of(to));
    std::vector<std::byte> found(expected.size());
    weightsync::Run run{weight.data(), from, expected.data(), to, 0, rows * columns};
    const TensorStats whole = capture(run, update, portable_set());
    run.out = found.data();
    TensorStats pieces;
    for (int64_t at = 0; at < run.count;) {
      const int64_t end = chance.between(at, run.count);
      pieces += capture(run.part(std::exchange(at, end), end), update, GetParam());
    }
    ASSERT_EQ(found, expected) << "seed " << seed;
    ASSERT_EQ(pieces.sum, whole.sum) << "seed " << seed;
    ASSERT_EQ(pieces.peak, whole.peak) << "seed " << seed;
    ASSERT_EQ(digest(found.data(), to, 0, run.count, GetParam()), whole.sum) << "seed " << seed;
  }
}

TEST_P(Kernels, EveryExponentRoundsAsInTheScalarCode) {
  std::vector<uint32_t> bits;
  for (uint32_t high = 0; high < (1U << 20); ++high) {
    for (const uint32_t low : {0U, 1U, 0xfffU}) {
      if (((high << 12 | low) & scalar::kMagnitude) <= scalar::kInfinity)
        bits.push_back(high << 12 | low);
    }
  }
  for (const DType to : {DType::kBF16, DType::kF16}) {
    std::vector<uint16_t> found(bits.size());
    capture({reinterpret_cast<const std::byte*>(bits.data()), DType::kF32,
             reinterpret_cast<std::byte*>(found.data()), to, 0, std::ssize(bits)},
            nullptr, GetParam());
    const auto round = to == DType::kF16 ? scalar::round_to_f16 : scalar::round_to_bf16;
    for (size_t i = 0; i < bits.size(); ++i) ASSERT_EQ(found[i], round(bits[i])) << bits[i];
  }
}

TEST_P(Kernels, EveryExponentQuantisesAsInTheScalarCode) {
  std::vector<float> values;
  for (uint32_t upper = 0; upper < 1U << 13; ++upper) {
    for (const uint32_t lower : {0U, 1U, 0x7ffffU})
      values.push_back(std::bit_cast<float>(upper << 19 | lower));
  }
  std::erase_if(values, [](float value) { return std::isnan(value); });
  std::vector<std::byte> codes(values.size());
  GetParam().quantise(values.data(), std::ssize(values), 1, codes.data());
  for (size_t i = 0; i < values.size(); ++i)
    ASSERT_EQ(static_cast<uint32_t>(codes[i]), e4m3::rounded(values[i])) << values[i];
  for (const int64_t count : {1, 15, 16, 1001})
    EXPECT_EQ(GetParam().peak_of(values.data(), count), std::bit_cast<uint32_t>(values[count - 1]));
}

TEST_P(Kernels, TheFloorCastsAsACaptureDoes) {
  const auto values = Chance(0).numbers(DType::kF32, 1001);
  std::vector<std::byte> expected(values.size() / 2);
  std::vector<std::byte> found(expected.size());
  capture({values.data(), DType::kF32, expected.data(), DType::kBF16, 0, 1001}, nullptr);
  GetParam().bare_cast({values.data(), DType::kF32, found.data(), DType::kBF16, 0, 1001});
  EXPECT_EQ(found, expected);
}

// The values in docs/formats.md, from the Python reference. They may never change.
TEST_P(Kernels, DigestsHaveTheirGoldenValues) {
  std::vector<int64_t> counting(3000);
  for (size_t i = 0; i < counting.size(); ++i) counting[i] = static_cast<int64_t>(i) - 1500;
  const std::array<float, 2> floats{1.0F, -2.5F};
  const std::array<uint8_t, 3> bytes{1, 128, 255};
  const auto of = [&](const void* data, DType dtype, int64_t count, std::vector<int64_t> shape) {
    return tensor_digest(digest(static_cast<const std::byte*>(data), dtype, 0, count, GetParam()),
                         dtype, shape)
        .hex();
  };
  EXPECT_EQ(of(floats.data(), DType::kF32, 2, {2}), "7c43170590ea0828a44cd60d66ea434f");
  EXPECT_EQ(of(bytes.data(), DType::kU8, 3, {3}), "d4187ddbbe5e1a5ef39bd52396de8d2e");
  EXPECT_EQ(of(counting.data(), DType::kI64, 3000, {30, 100}), "eba353cadb4b1b571d5fc20b6c829661");
  EXPECT_EQ(of(nullptr, DType::kBF16, 0, {0, 4}), "096614cd5742ca64e91a6c5c56831410");
}

TEST_P(Kernels, TheDigestSeesTheFaultsThatWeakerSumsMiss) {
  Chance chance(1);
  std::vector<uint16_t> words(4 * kDigestBlock);
  for (uint16_t& word : words) word = static_cast<uint16_t>(chance.between(1, 0xfffe));
  const DigestSum intact = sum_of(words);
  for (int round = 0; round < 2000; ++round) {
    const int64_t i = chance.between(0, kDigestBlock - 1);
    const int64_t j = round % 2 == 0 ? i + kDigestBlock : chance.between(i + 1, 2 * kDigestBlock);
    auto signs = words;
    signs[i] ^= 0x8000;
    signs[j] ^= 0x8000;
    auto steps = words;
    ++steps[i];
    steps[i + kDigestBlock] -= 2;
    ++steps[i + 2 * kDigestBlock];
    auto swapped = words;
    std::swap_ranges(&swapped[i], &swapped[i + 4], &swapped[j + 4]);
    for (const auto& faulty : {signs, steps, swapped}) ASSERT_NE(sum_of(faulty), intact) << round;
  }
}

TEST(Parallel, RunsEachTaskOnceAndPassesOnAFailure) {
  std::vector<std::atomic<int>> runs(1000);
  parallel_for(5, std::ssize(runs), [&](int64_t i) { ++runs[i]; });
  EXPECT_EQ(std::count(runs.begin(), runs.end(), 1), 1000);
  const auto fail = [](int64_t i) {
    if (i == 700) throw std::range_error("one task");
  };
  EXPECT_THROW(parallel_for(5, 1000, fail), std::range_error);
}

TEST(Parallel, KeepsWithinTheAffinity) {
  std::thread([] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    EXPECT_EQ(thread_share(), 1);
  }).join();
}

}  // namespace
}  // namespace weightsync::cpu
