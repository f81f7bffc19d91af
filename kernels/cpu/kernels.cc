#include "kernels/cpu/kernels.h"

#include <cstring>

#include "kernels/cpu/float_mode.h"

namespace weightsync::cpu {
namespace {

template <DType kDType, typename Bits>
uint32_t peak_of(const Run& run) {
  uint32_t peak = 0;
  for (int64_t i = 0; i < run.count; ++i)
    peak = std::max(peak, scalar::copied_peak(kDType, scalar::read<Bits>(run.in, i)));
  return peak;
}

uint32_t peak_of_copied(const Run& run) {
  switch (run.from) {
    case DType::kF64:
      return peak_of<DType::kF64, uint64_t>(run);
    case DType::kC64:
      return peak_of<DType::kC64, uint64_t>(run);
    case DType::kF8E5M2:
      return peak_of<DType::kF8E5M2, uint8_t>(run);
    case DType::kF8E4M3:
      return peak_of<DType::kF8E4M3, uint8_t>(run);
    case DType::kF8E8M0:
      return peak_of<DType::kF8E8M0, uint8_t>(run);
    case DType::kF8E4M3Fnuz:
      return peak_of<DType::kF8E4M3Fnuz, uint8_t>(run);
    case DType::kF8E5M2Fnuz:
      return peak_of<DType::kF8E5M2Fnuz, uint8_t>(run);
    default:
      return 0;
  }
}

}  // namespace

TensorStats capture(const Run& run, const LowRank* update, const InstructionSet& set) {
  if (run.count == 0) return {};
  if (!is_castable(run.from)) {
    std::memcpy(run.out, run.in, run.count * size_of(run.from));
    return {digest(run.out, run.to, run.first, run.count, set), peak_of_copied(run)};
  }
  const DefaultFloatMode mode;
  const TensorStats stat = set.convert(run, update);
  // Vector rounding does not handle NaN, and may turn it into a number, so such a run is redone.
  return stat.has_nan() ? portable_set().convert(run, update) : stat;
}

DigestSum digest(const std::byte* data, DType dtype, int64_t first, int64_t count,
                 const InstructionSet& set) {
  const int64_t words = size_of(dtype) / 2;
  if (words > 0) return set.sum_words(data, first * words, count * words);
  DigestSum sum;
  std::array<uint16_t, kDigestBlock> widened{};
  for (int64_t done = 0; done < count; done += kDigestBlock) {
    const int64_t n = std::min(kDigestBlock, count - done);
    for (int64_t i = 0; i < n; ++i) widened[i] = static_cast<uint16_t>(data[done + i]);
    sum += set.sum_words(reinterpret_cast<const std::byte*>(widened.data()), first + done, n);
  }
  return sum;
}

Digest digest_of_bytes(std::string_view bytes) {
  const auto* data = reinterpret_cast<const std::byte*>(bytes.data());
  const int64_t size = std::ssize(bytes);
  return tensor_digest(digest(data, DType::kU8, 0, size), DType::kU8, {&size, 1});
}

}  // namespace weightsync::cpu
