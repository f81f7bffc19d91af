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

/// How a run's output is stored. Only that for scratch memory is not digested.
enum class Output : uint8_t { kScratch, kCached, kStreamed };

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
        with_output(out,
                    [&](auto output) HWY_ATTR { steps<output>(in, chains, out, at, n, sum_); });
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
    DigestSum total;
    with_output(part.out, [&](auto output) HWY_ATTR {
      total = sum_sweeps(
          first * kWordsEach, part.count * kWordsEach, [&](int64_t word, TensorSum& sum) HWY_ATTR {
            const int64_t at = word / kWordsEach;
            const std::byte* in = part.in + at * kSize<kFrom>;
            prefetch_turn(in, kTurn * kSize<kFrom>, kSweepWords / kWordsEach * kSize<kFrom>);
            steps<output, false>(in, nullptr, part.out + at * kSize<kTo>, at, kTurn, sum);
          });
    });
    return total;
  }

  HWY_INLINE TensorStats finish() const {
    hwy::FlushStream();
    return {run_.is_scratch ? DigestSum() : sum_.result(),
            static_cast<uint32_t>(hn::GetLane(hn::MaxOfLanes(kInts, peak_)))};
  }

 private:
  static constexpr int64_t kBlock = kDigestBlock * 2 / kSize<kTo>;  // elements

  static HWY_INLINE void prefetch(const std::byte* in) {
    for (int64_t line = 0; line < kStep * kSize<kFrom>; line += kCacheLine) {
      __builtin_prefetch(in + kPrefetchBytes + line);
    }
  }

  // Calls `body` with the Output as a constant, which keeps that choice out of the inner loops.
  template <typename Body>
  HWY_INLINE void with_output(const std::byte* out, const Body& body) const {
    if (run_.is_scratch) return body(std::integral_constant<Output, Output::kScratch>());
    if (run_.stays_in_cache || !is_aligned(out))
      return body(std::integral_constant<Output, Output::kCached>());
    body(std::integral_constant<Output, Output::kStreamed>());
  }

  // Writes `count` elements, which are whole steps within one digest block. The sums are copied to
  // local variables, because the compiler must assume that a store to `out` changes any others.
  template <Output kOutput, bool kPrefetches = !kMerges>
  HWY_INLINE void steps(const std::byte* in, const float* chains, std::byte* out, int64_t at,
                        int64_t count, TensorSum& total) {
    BlockSum sum(at * kSize<kTo> / 2);
    Ints peak = peak_;
    const Floats scale = scale_;
    const auto value = [&](int64_t i) HWY_ATTR {
      Floats values = load_floats<kFrom>(in + i * kSize<kFrom>);
      if constexpr (kMerges) values = hn::MulAdd(scale, hn::LoadU(kFloats, chains + i), values);
      peak = hn::Max(peak, hn::And(hn::BitCast(kInts, values), hn::Set(kInts, scalar::kMagnitude)));
      return values;
    };
    const auto put = [&](Words words, int64_t i) HWY_ATTR {
      store_words(words, out + i * kSize<kTo>, kOutput == Output::kStreamed);
      if constexpr (kOutput != Output::kScratch) sum.add(words, i * kSize<kTo> / 2);
    };
#pragma GCC unroll 2
    for (int64_t i = 0; i < count; i += kStep) {
      if constexpr (kPrefetches) prefetch(in + i * kSize<kFrom>);
      const Floats first = value(i);
      const Floats second = value(i + kLanes);
      if constexpr (kTo == DType::kF32) {
        put(hn::BitCast(kWords, first), i);
        put(hn::BitCast(kWords, second), i + kLanes);
      } else {
        put(narrow<kTo>(first, second), i);
      }
    }
    peak_ = peak;
    total.add(sum);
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
    steps<Output::kCached, false>(padded_in, padded_chains, padded_out, at - padding, kStep, sum_);
    std::memcpy(out, padded_out + padding * kSize<kTo>, n * kSize<kTo>);
  }

  Run run_;
  Floats scale_;
  Ints peak_;
  TensorSum sum_;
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
