// Compares words on vectors. Highway compiles this header once for each instruction set.
#if defined(WEIGHTSYNC_CHANGES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef WEIGHTSYNC_CHANGES_INL_H
#undef WEIGHTSYNC_CHANGES_INL_H
#else
#define WEIGHTSYNC_CHANGES_INL_H
#endif

#include "kernels/cpu/digest-inl.h"

HWY_BEFORE_NAMESPACE();
namespace weightsync::cpu::HWY_NAMESPACE {

inline int64_t mark_changes(const std::byte* now, const std::byte* before, int64_t words,
                            uint64_t* marks) {
  const int64_t whole = words - words % 64;
  int64_t count = 0;
  const auto mark = [&](int64_t at) HWY_ATTR {
    // Masks of 16-bit lanes are packed with pext on AVX2, which AMD's older processors run very
    // slowly. So two vectors of comparisons are narrowed to one of bytes.
    const hn::ScalableTag<uint8_t> bytes;
    const auto compare = [&](int64_t i) HWY_ATTR {
      const auto is_same =
          hn::Eq(load_words(now + 2 * (at + i)), load_words(before + 2 * (at + i)));
      return hn::BitCast(bytes, hn::VecFromMask(kWords, is_same));
    };
    uint64_t same = 0;
#pragma GCC unroll 4
    for (int64_t i = 0; i < 64; i += 2 * kStep) {
      std::array<uint8_t, 8> stored;  // NOLINT(*-member-init)
      hn::StoreMaskBits(bytes,
                        hn::MaskFromVec(hn::ConcatEven(bytes, compare(i + kStep), compare(i))),
                        stored.data());
      hwy::UnsignedFromSize<2 * kStep / 8> bits = 0;
      std::memcpy(&bits, stored.data(), sizeof bits);
      same |= uint64_t{bits} << i;
    }
    marks[at / 64] = ~same;
    count += static_cast<int64_t>(hwy::PopCount(~same));
  };
  int64_t done = 0;
  for (; done + kSweepWords <= words; done += kSweepWords) {
    const auto turn = [&](int /*strand*/, int64_t at) HWY_ATTR {
      prefetch_turn(before + 2 * (done + at), 2 * kTurnWords, 2 * kSweepWords);
      for (int64_t i = 0; i < kTurnWords; i += 64) mark(done + at + i);
    };
    sweep(turn, [](int /*strand*/, int64_t /*at*/) {});
  }
  for (; done < whole; done += 64) mark(done);
  return count + portable_set().mark_changes(now + 2 * whole, before + 2 * whole, words - whole,
                                             marks + whole / 64);
}

}  // namespace weightsync::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
