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

/// Sums vectors of words within one digest block.
class BlockSum {
 public:
  /// `first` is the index in the tensor of a word of the block, and a multiple of kStep.
  HWY_INLINE explicit BlockSum(int64_t first)
      : keys_(kDigestKeys.data() + (first & (kDigestBlock - 1))) {
#pragma GCC unroll 4
    for (int j = 0; j < kDigestLanes; ++j) low_[j] = high_[j] = hn::Zero(kInts);
  }

  /// Adds the vector that begins `word` words after `first`.
  HWY_INLINE void add(Words words, int64_t word) {
#pragma GCC unroll 4
    for (int j = 0; j < kDigestLanes; ++j) {
      low_[j] = hn::ReorderWidenMulAccumulate(
          kInts, words, hn::Load(kWords, keys_ + word + j * kDigestBlock), low_[j], high_[j]);
    }
  }
  HWY_INLINE Ints lane(int j) const { return hn::Add(low_[j], high_[j]); }

 private:
  const int16_t* keys_;
  Ints low_[kDigestLanes];
  Ints high_[kDigestLanes];
};

/// Sums the blocks of a tensor, with no horizontal addition until the end.
class TensorSum {
 public:
  HWY_INLINE TensorSum() {
#pragma GCC unroll 4
    for (int j = 0; j < kDigestLanes; ++j) total_[j] = block_[j] = hn::Zero(kInts);
  }

  HWY_INLINE void add(const BlockSum& part) {
#pragma GCC unroll 4
    for (int j = 0; j < kDigestLanes; ++j) block_[j] = hn::Add(block_[j], part.lane(j));
  }
  /// Adds `count` words, which are whole vectors within one block, from word `first` of the tensor.
  HWY_INLINE void add(const std::byte* words, int64_t first, int64_t count) {
    BlockSum part(first);
#pragma GCC unroll 2
    for (int64_t i = 0; i < count; i += kStep) part.add(load_words(words + 2 * i), i);
    add(part);
  }

  /// Must follow the words added from one block, before those of another.
  HWY_INLINE void end_block(int64_t block) {
#pragma GCC unroll 4
    for (int j = 0; j < kDigestLanes; ++j) {
      const Ints multiplier = hn::Set(kInts, static_cast<int32_t>(block_multiplier(block, j)));
      total_[j] = hn::Add(total_[j], hn::Mul(block_[j], multiplier));
      block_[j] = hn::Zero(kInts);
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
  Ints block_[kDigestLanes];
};

// One core moves about a third more data if it interleaves several pages than if it reads them in
// order. So memory is processed in sweeps. A sweep has one strand for each of those pages, and the
// strands take turns of kTurnWords words.
constexpr int kStrands = 4;
constexpr int64_t kStrandWords = 2 * kDigestBlock;
constexpr int64_t kSweepWords = kStrands * kStrandWords;
constexpr int64_t kTurnWords = 128;

/// Calls turn(strand, the first word of the turn) for one sweep, and end_block(strand, a word of
/// the block) whenever a strand has finished a digest block. Words count from the sweep's start.
template <typename Turn, typename EndBlock>
HWY_INLINE void sweep(const Turn& turn, const EndBlock& end_block) {
  for (int64_t block = 0; block < kStrandWords; block += kDigestBlock) {
    for (int64_t at = block; at < block + kDigestBlock; at += kTurnWords) {
#pragma GCC unroll 4
      for (int strand = 0; strand < kStrands; ++strand) turn(strand, strand * kStrandWords + at);
    }
#pragma GCC unroll 4
    for (int strand = 0; strand < kStrands; ++strand)
      end_block(strand, strand * kStrandWords + block);
  }
}

/// Prefetches the same bytes of the next sweep, which is `ahead` bytes further on.
HWY_INLINE void prefetch_turn(const std::byte* at, int64_t bytes, int64_t ahead) {
#pragma GCC unroll 8
  for (int64_t line = 0; line < bytes; line += kCacheLine)
    __builtin_prefetch(at + ahead + line, 0, 2);
}

/// Returns the digest sum of whole sweeps from word `first` on, which must begin a digest block.
/// `step(i, sum)` adds the turn that begins i words in.
template <typename Step>
HWY_INLINE DigestSum sum_sweeps(int64_t first, int64_t count, const Step& step) {
  TensorSum sums[kStrands];
  for (int64_t done = 0; done < count; done += kSweepWords) {
    sweep([&](int strand, int64_t at) HWY_ATTR { step(done + at, sums[strand]); },
          [&](int strand, int64_t at)
              HWY_ATTR { sums[strand].end_block((first + done + at) / kDigestBlock); });
  }
  DigestSum total;
#pragma GCC unroll 4
  for (const TensorSum& sum : sums) total += sum.result();
  return total;
}

/// Returns the part of the words [first, end) that makes up whole sweeps. It may be empty.
HWY_INLINE std::pair<int64_t, int64_t> sweeps_in(int64_t first, int64_t end) {
  const int64_t begin = std::min(end, (first + kDigestBlock - 1) / kDigestBlock * kDigestBlock);
  return {begin, end - (end - begin) % kSweepWords};
}

inline DigestSum sum_in_order(const std::byte* words, int64_t first, int64_t count) {
  TensorSum sum;
  const int64_t end = first + count;
  for (int64_t at = first; at < end;) {
    const int64_t block = at / kDigestBlock;
    const int64_t padding = at % kStep;
    if (padding != 0 || end - at < kStep) {  // a ragged edge, padded with zeros
      const int64_t n = std::min(kStep - padding, end - at);
      std::byte padded[kVectorBytes] = {};
      std::memcpy(padded + 2 * padding, words + 2 * (at - first), 2 * n);
      sum.add(padded, at - padding, kStep);
      at += n;
    } else {
      const int64_t stop = std::min(end - end % kStep, (block + 1) * kDigestBlock);
      BlockSum part(at);
      for (const int64_t begin = at; at < stop; at += kStep) {
        __builtin_prefetch(words + 2 * (at - first) + kPrefetchBytes);
        part.add(load_words(words + 2 * (at - first)), at - begin);
      }
      sum.add(part);
    }
    sum.end_block(block);
  }
  return sum.result();
}

inline DigestSum sum_words(const std::byte* words, int64_t first, int64_t count) {
  const auto [begin, end] = sweeps_in(first, first + count);
  if (begin == end) return sum_in_order(words, first, count);
  const std::byte* swept = words + 2 * (begin - first);
  DigestSum total = sum_sweeps(begin, end - begin, [&](int64_t at, TensorSum& sum) HWY_ATTR {
    prefetch_turn(swept + 2 * at, 2 * kTurnWords, 2 * kSweepWords);
    sum.add(swept + 2 * at, at, kTurnWords);
  });
  total += sum_in_order(words, first, begin - first);
  return total += sum_in_order(words + 2 * (end - first), end, first + count - end);
}

}  // namespace weightsync::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
