// The kernels in plain C++, for processors with no supported SIMD.
#include <cmath>

#include "kernels/cpu/kernels.h"

namespace weightsync::cpu {
namespace {

DigestSum sum_words(const std::byte* words, int64_t first, int64_t count) {
  DigestSum sum;
  for (int64_t at = first; at < first + count;) {
    const int64_t block = at / kDigestBlock;
    const int64_t end = std::min(first + count, (block + 1) * kDigestBlock);
    for (int lane = 0; lane < kDigestLanes; ++lane) {
      uint32_t inner = 0;
      for (int64_t i = at; i < end; ++i) {
        inner += static_cast<uint32_t>(kDigestKeys[lane * kDigestBlock + i % kDigestBlock] *
                                       scalar::read<int16_t>(words, i - first));
      }
      sum.lanes[lane] += inner * block_multiplier(block, lane);
    }
    at = end;
  }
  return sum;
}

TensorStats convert(const Run& run, const LowRank* update) {
  TensorStats stat;
  for (int64_t i = 0; i < run.count; ++i) {
    float value = scalar::load(run.in, run.from, i);
    if (update != nullptr) {
      const int64_t row = (run.first + i) / update->columns;
      const int64_t column = (run.first + i) % update->columns;
      float chain = 0;
      for (int64_t k = 0; k < update->rank; ++k) {
        chain = std::fma(update->left.at(row, k), update->right.at(k, column), chain);
      }
      value = std::fma(update->scale, chain, value);
    }
    stat.peak = std::max(stat.peak, std::bit_cast<uint32_t>(value) & scalar::kMagnitude);
    scalar::store(run.out, run.to, i, value);
  }
  const int64_t words = size_of(run.to) / 2;
  stat.sum = sum_words(run.out, run.first * words, run.count * words);
  return stat;
}

void bare_cast(const Run& run) {
  for (int64_t i = 0; i < run.count; ++i) {
    scalar::store(run.out, DType::kBF16, i, scalar::read<float>(run.in, i));
  }
}

void add_squares(const float* values, int64_t rows, int64_t width, int64_t step, SquareSum* sums) {
  for (int64_t i = 0; i < rows * width; ++i) sums[i % width * step].add(values[i]);
}

uint32_t peak_of(const float* values, int64_t count) {
  uint32_t peak = 0;
  for (int64_t i = 0; i < count; ++i)
    peak = std::max(peak, std::bit_cast<uint32_t>(values[i]) & scalar::kMagnitude);
  return peak;
}

void quantise(const float* values, int64_t count, float multiplier, std::byte* out) {
  for (int64_t i = 0; i < count; ++i)
    out[i] = static_cast<std::byte>(e4m3::rounded(values[i] * multiplier));
}

int64_t mark_changes(const std::byte* now, const std::byte* before, int64_t words,
                     uint64_t* marks) {
  std::fill_n(marks, (words + 63) / 64, 0);
  int64_t count = 0;
  for (int64_t i = 0; i < words; ++i) {
    if (scalar::read<uint16_t>(now, i) == scalar::read<uint16_t>(before, i)) continue;
    marks[i / 64] |= uint64_t{1} << i % 64;
    ++count;
  }
  return count;
}

}  // namespace

const InstructionSet& portable_set() {
  static constexpr InstructionSet kSet{"portable",  convert, sum_words, bare_cast,
                                       add_squares, peak_of, quantise,  mark_changes};
  return kSet;
}

}  // namespace weightsync::cpu
