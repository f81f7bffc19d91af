// The fused cast on vectors. Highway compiles this header once for each instruction set.
#if defined(WEIGHTSYNC_CAST_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef WEIGHTSYNC_CAST_INL_H
#undef WEIGHTSYNC_CAST_INL_H
#else
#define WEIGHTSYNC_CAST_INL_H
#endif

#include <hwy/cache_control.h>

#include "kernels/cpu/digest-inl.h"
#include "kernels/cpu/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace weightsync::cpu::HWY_NAMESPACE {

template <DType kType>
constexpr int64_t kSize = kType == DType::kF32 ? 4 : 2;

template <DType kFrom>
HWY_INLINE Floats load_floats(const std::byte* data) {
  if constexpr (kFrom == DType::kF32) {
    return hn::BitCast(kFloats, load_words(data));
  } else {
    const hn::Half<hn::ScalableTag<uint8_t>> bytes;
    const auto half = hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(data));
    if constexpr (kFrom == DType::kF16) {
      return hn::PromoteTo(kFloats,
                           hn::BitCast(hn::Rebind<hwy::float16_t, hn::ScalableTag<float>>(), half));
    } else {
      const auto words = hn::BitCast(hn::Rebind<uint16_t, hn::ScalableTag<float>>(), half);
      return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::PromoteTo(kBits, words)));
    }
  }
}

/// The bf16 nearest to each value, in the upper half of its lane.
HWY_INLINE auto round_upper_half(Floats values) {
  const auto bits = hn::BitCast(kBits, values);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kBits, 1));
  return hn::BitCast(hn::ScalableTag<uint16_t>(),
                     hn::Add(hn::Add(bits, hn::Set(kBits, 0x7fff)), odd));
}

template <DType kTo>
HWY_INLINE Words narrow(Floats first, Floats second) {
  const hn::ScalableTag<uint16_t> whole;
  if constexpr (kTo == DType::kBF16) {
    return hn::BitCast(kWords,
                       hn::ConcatOdd(whole, round_upper_half(second), round_upper_half(first)));
  } else {
    const hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> halves;
    const hn::Half<hn::ScalableTag<uint16_t>> half;
    return hn::BitCast(kWords, hn::Combine(whole, hn::BitCast(half, hn::DemoteTo(halves, second)),
                                           hn::BitCast(half, hn::DemoteTo(halves, first))));
  }
}

/// Streaming stores skip the read of each line that they overwrite, but need alignment.
HWY_INLINE void store_words(Words words, std::byte* out, bool stream) {
  if (stream) {
    hn::Stream(words, kWords, reinterpret_cast<int16_t*>(out));
  } else {
    const hn::ScalableTag<uint8_t> bytes;
    hn::StoreU(hn::BitCast(bytes, words), bytes, reinterpret_cast<uint8_t*>(out));
  }
}

HWY_INLINE bool is_aligned(const std::byte* address) {
  return reinterpret_cast<uintptr_t>(address) % kVectorBytes == 0;
}

/// Writes parts of one run, and accumulates their stats in vector registers.
template <DType kFrom, DType kTo, bool kMerges>
class Writer {
 public:
  HWY_INLINE Writer(const Run& run, float scale)
      : run_(run), scale_(hn::Set(kFloats, scale)), peak_(hn::Zero(kInts)) {}

  /// Writes elements [at, end) of the tensor. When merging, `chains` has their FMA chains.
  HWY_INLINE void write(int64_t at, int64_t end, const float* chains) {
    while (at < end) {
      const std::byte* in = run_.in + (at - run_.first) * kSize<kFrom>;
      std::byte* out = run_.out + (at - run_.first) * kSize<kTo>;
      const int64_t block = at / kBlock;
      int64_t n = 0;
      if (at % kStep != 0 || end - at < kStep) {
        n = std::min(kStep - at % kStep, end - at);
        ragged_step(in, chains, out, at, n);
      } else {
        n = std::min(end - end % kStep, (block + 1) * kBlock) - at;
        const bool stream = streams_to(out);
        for (int64_t i = 0; i < n; i += kStep) {
          if constexpr (!kMerges) prefetch(in + i * kSize<kFrom>);
          step(in + i * kSize<kFrom>, kMerges ? chains + i : nullptr, out + i * kSize<kTo>, at + i,
               stream, sum_);
        }
      }
      if (!run_.is_scratch) sum_.end_block(block);
      at += n;
      if constexpr (kMerges) chains += n;
    }
  }

  /// Like `write`, for elements whose output makes up whole sweeps. Returns their digest sum.
  HWY_INLINE DigestSum write_sweeps(int64_t first, int64_t end) {
    constexpr int64_t kWordsEach = kSize<kTo> / 2;
    constexpr int64_t kTurn = kTurnWords / kWordsEach;
    const Run part = run_.part(first, end);
    const bool stream = streams_to(part.out);
    return sum_sweeps(
        first * kWordsEach, part.count * kWordsEach, [&](int64_t word, VectorSum& sum) HWY_ATTR {
          const int64_t at = word / kWordsEach;
          const std::byte* in = part.in + at * kSize<kFrom>;
          prefetch_turn(in, kTurn * kSize<kFrom>, kSweepWords / kWordsEach * kSize<kFrom>);
          for (int64_t i = 0; i < kTurn; i += kStep)
            step(in + i * kSize<kFrom>, nullptr, part.out + (at + i) * kSize<kTo>, at + i, stream,
                 sum);
        });
  }

  HWY_INLINE TensorStats finish() const {
    hwy::FlushStream();
    return {sum_.result(), static_cast<uint32_t>(hn::GetLane(hn::MaxOfLanes(kInts, peak_)))};
  }

 private:
  static constexpr int64_t kBlock = kDigestBlock * 2 / kSize<kTo>;  // elements

  static HWY_INLINE void prefetch(const std::byte* in) {
    for (int64_t line = 0; line < kStep * kSize<kFrom>; line += kCacheLine) {
      __builtin_prefetch(in + kPrefetchBytes + line);
    }
  }

  HWY_INLINE bool streams_to(const std::byte* out) const {
    return !run_.is_scratch && !run_.stays_in_cache && is_aligned(out);
  }

  HWY_INLINE Floats value(const std::byte* in, const float* chains, int64_t offset) {
    Floats values = load_floats<kFrom>(in + offset * kSize<kFrom>);
    if constexpr (kMerges) values = hn::MulAdd(scale_, hn::LoadU(kFloats, chains + offset), values);
    peak_ = hn::Max(peak_, hn::And(hn::BitCast(kInts, values), hn::Set(kInts, scalar::kMagnitude)));
    return values;
  }

  HWY_INLINE void put(Words words, std::byte* out, int64_t word, bool stream,
                      VectorSum& sum) const {
    store_words(words, out, stream);
    if (!run_.is_scratch) sum.add(words, word);
  }

  HWY_INLINE void step(const std::byte* in, const float* chains, std::byte* out, int64_t at,
                       bool stream, VectorSum& sum) {
    const Floats first = value(in, chains, 0);
    const Floats second = value(in, chains, kLanes);
    if constexpr (kTo == DType::kF32) {
      put(hn::BitCast(kWords, first), out, 2 * at, stream, sum);
      put(hn::BitCast(kWords, second), out + kVectorBytes, 2 * at + kStep, stream, sum);
    } else {
      put(narrow<kTo>(first, second), out, at, stream, sum);
    }
  }

  // Writes fewer than kStep elements. They are padded with zeros, which do not affect the stats.
  HWY_INLINE void ragged_step(const std::byte* in, const float* chains, std::byte* out, int64_t at,
                              int64_t n) {
    const int64_t padding = at % kStep;
    std::byte padded_in[kStep * kSize<kFrom>] = {};
    std::byte padded_out[kStep * kSize<kTo>];
    float padded_chains[kStep] = {};
    std::memcpy(padded_in + padding * kSize<kFrom>, in, n * kSize<kFrom>);
    if constexpr (kMerges) std::memcpy(padded_chains + padding, chains, n * sizeof(float));
    step(padded_in, padded_chains, padded_out, at - padding, false, sum_);
    std::memcpy(out, padded_out + padding * kSize<kTo>, n * kSize<kTo>);
  }

  Run run_;
  Floats scale_;
  Ints peak_;
  VectorSum sum_;
};

template <DType kFrom, DType kTo>
TensorStats cast(const Run& run) {
  Writer<kFrom, kTo, false> writer(run, 0);
  constexpr int64_t kWordsEach = kSize<kTo> / 2;
  const int64_t last = run.first + run.count;
  const auto [begin, end] = sweeps_in(run.first * kWordsEach, last * kWordsEach);
  writer.write(run.first, begin / kWordsEach, nullptr);
  TensorStats stat;
  if (begin < end) stat.sum = writer.write_sweeps(begin / kWordsEach, end / kWordsEach);
  writer.write(end / kWordsEach, last, nullptr);
  return stat += writer.finish();
}

inline void bare_cast(const Run& run) {
  const bool stream = is_aligned(run.out);
  const int64_t whole = run.count - run.count % kSweepWords;
  for (int64_t done = 0; done < whole; done += kSweepWords) {
    const std::byte* in = run.in + 4 * done;
    std::byte* out = run.out + 2 * done;
    const auto turn = [&](int /*strand*/, int64_t at) HWY_ATTR {
      prefetch_turn(in + 4 * at, 4 * kTurnWords, 4 * kSweepWords);
      for (int64_t i = at; i < at + kTurnWords; i += kStep) {
        store_words(narrow<DType::kBF16>(load_floats<DType::kF32>(in + 4 * i),
                                         load_floats<DType::kF32>(in + 4 * (i + kLanes))),
                    out + 2 * i, stream);
      }
    };
    sweep(turn, [](int /*strand*/, int64_t /*at*/) {});
  }
  hwy::FlushStream();
  portable_set().bare_cast(run.part(run.first + whole, run.first + run.count));
}

}  // namespace weightsync::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
