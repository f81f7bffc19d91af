// Sums of squares on vectors. Highway compiles this header once for each instruction set.
#if defined(WEIGHTSYNC_NORMS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef WEIGHTSYNC_NORMS_INL_H
#undef WEIGHTSYNC_NORMS_INL_H
#else
#define WEIGHTSYNC_NORMS_INL_H
#endif

#include "kernels/cpu/digest-inl.h"
#include "kernels/norms.h"

HWY_BEFORE_NAMESPACE();
namespace weightsync::cpu::HWY_NAMESPACE {

constexpr hn::ScalableTag<double> kDoubles;
using Doubles = hn::Vec<hn::ScalableTag<double>>;
constexpr int64_t kDoubleLanes = kLanes / 2;

/// A SquareSum in each lane.
class SquareSums {
 public:
  HWY_INLINE SquareSums() : high_(hn::Zero(kDoubles)), middle_(high_), low_(high_) {}

  HWY_INLINE void add(const float* values) {
    const hn::Rebind<float, hn::ScalableTag<double>> floats;
    const Doubles wide = hn::PromoteTo(kDoubles, hn::LoadU(floats, values));
    // A square is exact, so fusing it changes nothing.
    const Doubles high_cut = hn::Set(kDoubles, SquareSum::kHighCut);
    const Doubles upper = hn::Sub(hn::MulAdd(wide, wide, high_cut), high_cut);
    const Doubles rest = hn::MulSub(wide, wide, upper);
    const Doubles middle_cut = hn::Set(kDoubles, SquareSum::kMiddleCut);
    const Doubles lower = hn::Sub(hn::Add(rest, middle_cut), middle_cut);
    high_ = hn::Add(high_, upper);
    middle_ = hn::Add(middle_, lower);
    low_ = hn::Add(low_, hn::Sub(rest, lower));
  }

  /// Adds lane i to sums[i * step].
  HWY_INLINE void add_to(SquareSum* sums, int64_t step) const {
    double parts[3][kDoubleLanes];
    hn::StoreU(high_, kDoubles, parts[0]);
    hn::StoreU(middle_, kDoubles, parts[1]);
    hn::StoreU(low_, kDoubles, parts[2]);
    for (int64_t i = 0; i < kDoubleLanes; ++i) {
      sums[i * step].high += parts[0][i];
      sums[i * step].middle += parts[1][i];
      sums[i * step].low += parts[2][i];
    }
  }

 private:
  Doubles high_;
  Doubles middle_;
  Doubles low_;
};

inline void add_squares(const float* values, int64_t rows, int64_t width, int64_t step,
                        SquareSum* sums) {
  const int64_t whole = width - width % kDoubleLanes;
  if (step == 0) {
    SquareSums lanes;
    for (int64_t i = 0; i < whole; i += kDoubleLanes) lanes.add(values + i);
    lanes.add_to(sums, 0);
  }
  for (int64_t i = 0; step > 0 && i < whole; i += kDoubleLanes) {
    SquareSums lanes;
    for (int64_t row = 0; row < rows; ++row) lanes.add(values + row * width + i);
    lanes.add_to(sums + i, 1);
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = whole; i < width; ++i) sums[i * step].add(values[row * width + i]);
  }
}

}  // namespace weightsync::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
