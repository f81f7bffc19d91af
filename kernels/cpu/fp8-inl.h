// Quantising on vectors. Highway compiles this header once for each instruction set.
#if defined(WEIGHTSYNC_FP8_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef WEIGHTSYNC_FP8_INL_H
#undef WEIGHTSYNC_FP8_INL_H
#else
#define WEIGHTSYNC_FP8_INL_H
#endif

#include "kernels/cpu/digest-inl.h"
#include "kernels/cpu/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace weightsync::cpu::HWY_NAMESPACE {

HWY_INLINE Ints magnitudes_of(Floats values) {
  return hn::And(hn::BitCast(kInts, values), hn::Set(kInts, scalar::kMagnitude));
}

inline uint32_t peak_of(const float* values, int64_t count) {
  const int64_t whole = count - count % kLanes;
  Ints peaks = hn::Zero(kInts);
  for (int64_t i = 0; i < whole; i += kLanes)
    peaks = hn::Max(peaks, magnitudes_of(hn::LoadU(kFloats, values + i)));
  const auto peak = static_cast<uint32_t>(hn::GetLane(hn::MaxOfLanes(kInts, peaks)));
  if (whole == count) return peak;
  return std::max(peak, portable_set().peak_of(values + whole, count - whole));
}

/// The vector form of e4m3::rounded. It rounds by adding a power of two whose last place equals the
/// code's last place.
HWY_INLINE Ints codes_of(Floats values) {
  const Ints magnitudes =
      hn::Min(magnitudes_of(values), hn::BitCast(kInts, hn::Set(kFloats, e4m3::kLargest)));
  const Ints exponents = hn::Max(hn::And(magnitudes, hn::Set(kInts, scalar::kInfinity)),
                                 hn::Set(kInts, e4m3::kSmallestNormal));
  const Ints cuts = hn::Add(exponents, hn::Set(kInts, 20 << 23));
  const Floats sums = hn::Add(hn::BitCast(kFloats, magnitudes), hn::BitCast(kFloats, cuts));
  const Ints steps = hn::Sub(hn::BitCast(kInts, sums), cuts);
  const Ints bases = hn::ShiftRight<20>(hn::Sub(exponents, hn::Set(kInts, e4m3::kSmallestNormal)));
  const Ints signs = hn::And(hn::ShiftRight<24>(hn::BitCast(kInts, values)), hn::Set(kInts, 0x80));
  return hn::Or(hn::Add(bases, steps), signs);
}

inline void quantise(const float* values, int64_t count, float multiplier, std::byte* out) {
  const hn::Rebind<uint8_t, hn::ScalableTag<float>> bytes;
  const int64_t whole = count - count % kLanes;
  for (int64_t i = 0; i < whole; i += kLanes) {
    const Floats scaled = hn::Mul(hn::LoadU(kFloats, values + i), hn::Set(kFloats, multiplier));
    hn::StoreU(hn::DemoteTo(bytes, codes_of(scaled)), bytes, reinterpret_cast<uint8_t*>(out + i));
  }
  if (whole < count)
    portable_set().quantise(values + whole, count - whole, multiplier, out + whole);
}

}  // namespace weightsync::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
