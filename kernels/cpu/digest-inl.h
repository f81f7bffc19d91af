// The digest on vectors. Highway compiles this header once for each instruction set.
#if defined(WEIGHTSYNC_DIGEST_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef WEIGHTSYNC_DIGEST_INL_H
#undef WEIGHTSYNC_DIGEST_INL_H
#else
#define WEIGHTSYNC_DIGEST_INL_H
#endif

#include <hwy/highway.h>

#include "kernels/run.h"

HWY_BEFORE_NAMESPACE();
namespace weightsync::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::ScalableTag<int32_t> kInts;
constexpr hn::ScalableTag<uint32_t> kBits;
constexpr hn::ScalableTag<int16_t> kWords;
using Floats = hn::Vec<hn::ScalableTag<float>>;
using Ints = hn::Vec<hn::ScalableTag<int32_t>>;
using Words = hn::Vec<hn::ScalableTag<int16_t>>;

constexpr int64_t kLanes = hn::MaxLanes(kFloats);
constexpr int64_t kStep = 2 * kLanes;  // words in a vector
constexpr int64_t kVectorBytes = 4 * kLanes;
constexpr int64_t kCacheLine = 64;
// Hardware prefetchers stop at each page's end; reading this far ahead bridges the gap.
constexpr int64_t kPrefetchBytes = 2048;

HWY_INLINE Words load_words(const std::byte* data) {
  return hn::BitCast(kWords,
                     hn::LoadU(hn::ScalableTag<uint8_t>(), reinterpret_cast<const uint8_t*>(data)));
}

/// Sums vectors of words, block by block, with no horizontal addition until the end.
class VectorSum {
 public:
  HWY_INLINE VectorSum() {
#pragma GCC unroll 4
    for (int j = 0; j < kDigestLanes; ++j) total_[j] = low_[j] = high_[j] = hn::Zero(kInts);
  }

  /// `word` is the index in the tensor of the vector's first word, a multiple of kStep.
  HWY_INLINE void add(Words words, int64_t word) {
    const int16_t* keys = kDigestKeys.data() + (word & (kDigestBlock - 1));
#pragma GCC unroll 4
    for (int j = 0; j < kDigestLanes; ++j) {
      low_[j] = hn::ReorderWidenMulAccumulate(
          kInts, words, hn::Load(kWords, keys + j * kDigestBlock), low_[j], high_[j]);
    }
  }

  /// Must follow the words added from one block, before those of another.
  HWY_INLINE void end_block(int64_t block) {
#pragma GCC unroll 4
    for (int j = 0; j < kDigestLanes; ++j) {
      const Ints multiplier = hn::Set(kInts, static_cast<int32_t>(block_multiplier(block, j)));
      total_[j] = hn::Add(total_[j], hn::Mul(hn::Add(low_[j], high_[j]), multiplier));
      low_[j] = high_[j] = hn::Zero(kInts);
    }
  }

  HWY_INLINE DigestSum result() const {
    DigestSum sum;
#pragma GCC unroll 4
    for (int j = 0; j < kDigestLanes; ++j) {
      sum.lanes[j] = hn::GetLane(hn::SumOfLanes(kBits, hn::BitCast(kBits, total_[j])));
    }
    return sum;
  }

 private:
  Ints total_[kDigestLanes];
  Ints low_[kDigestLanes];
  Ints high_[kDigestLanes];
};

inline DigestSum sum_words(const std::byte* words, int64_t first, int64_t count) {
  VectorSum sum;
  const int64_t end = first + count;
  for (int64_t at = first; at < end;) {
    const int64_t block = at / kDigestBlock;
    const int64_t lead = at % kStep;
    if (lead != 0 || end - at < kStep) {  // a ragged edge, padded with zeros
      const int64_t n = std::min(kStep - lead, end - at);
      std::byte padded[kVectorBytes] = {};
      std::memcpy(padded + 2 * lead, words + 2 * (at - first), 2 * n);
      sum.add(load_words(padded), at - lead);
      at += n;
    } else {
      const int64_t stop = std::min(end - end % kStep, (block + 1) * kDigestBlock);
      for (; at < stop; at += kStep) {
        __builtin_prefetch(words + 2 * (at - first) + kPrefetchBytes);
        sum.add(load_words(words + 2 * (at - first)), at);
      }
    }
    sum.end_block(block);
  }
  return sum.result();
}

}  // namespace weightsync::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
