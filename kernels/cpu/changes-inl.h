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
    uint64_t same = 0;
#pragma GCC unroll 8
    for (int64_t i = 0; i < 64; i += kStep) {
      uint64_t bits = 0;
      hn::StoreMaskBits(kWords,
                        hn::Eq(load_words(now + 2 * (at + i)), load_words(before + 2 * (at + i))),
                        reinterpret_cast<uint8_t*>(&bits));
      same |= bits << i;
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
