// Compiles the vector kernels for each instruction set, and finds those that this processor runs.
#include "kernels/cpu/kernels.h"

// Only sets with a true FMA and an fp16 conversion that rounds to nearest give the right bits.
#if defined(__x86_64__)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd.cc"
#include <hwy/foreach_target.h>
#endif

#include <hwy/highway.h>

#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2 || defined(__aarch64__)
#include "kernels/cpu/changes-inl.h"
#include "kernels/cpu/fp8-inl.h"
#include "kernels/cpu/merge-inl.h"
#include "kernels/cpu/norms-inl.h"

HWY_BEFORE_NAMESPACE();
namespace weightsync::cpu::HWY_NAMESPACE {
namespace {

template <DType kFrom, DType kTo>
TensorStats convert_as(const Run& run, const LowRank* update) {
  return update == nullptr ? cast<kFrom, kTo>(run) : merge<kFrom, kTo>(run, *update);
}

template <DType kFrom>
TensorStats convert_from(const Run& run, const LowRank* update) {
  if (run.to == DType::kBF16) return convert_as<kFrom, DType::kBF16>(run, update);
  if (run.to == DType::kF16) return convert_as<kFrom, DType::kF16>(run, update);
  return convert_as<kFrom, DType::kF32>(run, update);
}

TensorStats convert(const Run& run, const LowRank* update) {
  if (run.from == DType::kBF16) return convert_from<DType::kBF16>(run, update);
  if (run.from == DType::kF16) return convert_from<DType::kF16>(run, update);
  return convert_from<DType::kF32>(run, update);
}

}  // namespace
}  // namespace weightsync::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
#define WEIGHTSYNC_SET(name, space)                                                               \
  InstructionSet {                                                                                \
    name, space::convert, space::sum_words, space::bare_cast, space::add_squares, space::peak_of, \
        space::quantise, space::mark_changes                                                      \
  }

namespace weightsync::cpu {

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> kSets = [] {
    std::vector<InstructionSet> sets;
#if HWY_TARGETS & HWY_AVX3
    if ((hwy::SupportedTargets() & HWY_AVX3) != 0) sets.push_back(WEIGHTSYNC_SET("avx512", N_AVX3));
#endif
#if HWY_TARGETS & HWY_AVX2
    if ((hwy::SupportedTargets() & HWY_AVX2) != 0) sets.push_back(WEIGHTSYNC_SET("avx2", N_AVX2));
#endif
#if defined(__aarch64__)
    sets.push_back(WEIGHTSYNC_SET("neon", HWY_NAMESPACE));
#endif
    sets.push_back(portable_set());
    return sets;
  }();
  return kSets;
}

}  // namespace weightsync::cpu
#endif
