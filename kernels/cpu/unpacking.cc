#include "kernels/cpu/float_mode.h"
#include "kernels/cpu/kernels.h"

namespace weightsync::cpu {
namespace {

// Dequantises elements [at, end), which lie in one block.
template <DType kType>
void unpack_nibbles(const Unpacking& work, int64_t at, int64_t end, float largest) {
  std::array<float, 16> values{};
  for (int code = 0; code < 16; ++code)
    values[code] = scalar::rounded(work.table[code] * largest, kType);
  float* out = work.out + (at - work.first);
  if (at % 2 != 0) *out++ = values[work.nibble_of(at++)];
  const auto* codes = reinterpret_cast<const uint8_t*>(work.codes + (at / 2 - work.first / 2));
  const int64_t pairs = (end - at) / 2;
#pragma GCC unroll 8
  for (int64_t i = 0; i < pairs; ++i) {
    const size_t pair = codes[i];
    out[2 * i] = values[pair >> 4];
    out[2 * i + 1] = values[pair & 15];
  }
  if ((end - at) % 2 != 0) out[2 * pairs] = values[work.nibble_of(end - 1)];
}

void unpack_bytes(const Unpacking& work, int64_t at, int64_t end, float largest) {
  const std::byte* __restrict codes = work.codes + (at - work.first);
  float* __restrict out = work.out + (at - work.first);
  for (int64_t i = 0; i < end - at; ++i) out[i] = Unpacking::byte_value(codes[i], largest);
}

}  // namespace

void run(const Unpacking& work, const InstructionSet& /*set*/) {
  const DefaultFloatMode mode;
  auto* unpack = unpack_nibbles<DType::kF32>;
  if (work.dtype == DType::kBF16) unpack = unpack_nibbles<DType::kBF16>;
  if (work.dtype == DType::kF16) unpack = unpack_nibbles<DType::kF16>;
  if (work.table == nullptr) unpack = unpack_bytes;
  const int64_t end = work.first + work.count;
  for (int64_t at = work.first, block = at / work.block; at < end; at = ++block * work.block)
    unpack(work, at, std::min(end, (block + 1) * work.block), work.absmax_of(block));
}

}  // namespace weightsync::cpu
