// Eight elements in a thread's registers: how they are loaded, rounded, stored and digested.
//
// This file and the tiles compile for the host too, where the tests run them block by block.
#pragma once

#include <cmath>

#include "kernels/cuda/batch.h"
#include "kernels/cuda/tuning.h"

#ifdef __CUDACC__
#define WEIGHTSYNC_DEVICE __device__ __forceinline__
#define WEIGHTSYNC_TABLE __device__ const
#define WEIGHTSYNC_UNROLL _Pragma("unroll")
#else
#define WEIGHTSYNC_DEVICE inline
#define WEIGHTSYNC_TABLE inline constexpr
#define WEIGHTSYNC_UNROLL
#endif

namespace weightsync::cuda {

/// The widest access that a thread can make.
struct alignas(16) Quad : std::array<uint32_t, 4> {};

template <typename T>
WEIGHTSYNC_DEVICE T load(const void* at) {
#ifdef __CUDACC__
  if constexpr (sizeof(T) == sizeof(Quad)) {
    const uint4 quad = __ldg(static_cast<const uint4*>(at));
    return {{quad.x, quad.y, quad.z, quad.w}};
  } else {
    return __ldg(static_cast<const T*>(at));
  }
#else
  return *static_cast<const T*>(at);
#endif
}

template <typename T>
WEIGHTSYNC_DEVICE void store(void* at, const T& value) {
#ifdef __CUDACC__
  if constexpr (sizeof(T) == sizeof(Quad)) {
    __stcs(static_cast<uint4*>(at), make_uint4(value[0], value[1], value[2], value[3]));
  } else {
    __stcs(static_cast<T*>(at), value);
  }
#else
  *static_cast<T*>(at) = value;
#endif
}

template <int kSize>
using Bits =
    std::conditional_t<kSize == 1, uint8_t, std::conditional_t<kSize == 2, uint16_t, uint32_t>>;

/// Eight elements of `kSize` bytes each, packed as in memory.
template <int kSize>
struct Octet {
  static constexpr int kPerRegister = 4 / kSize;
  std::array<uint32_t, kOctet / kPerRegister> registers;

  /// Whether vector accesses can reach the octets at `address` and after it.
  WEIGHTSYNC_DEVICE static bool is_aligned(const void* address) {
    return reinterpret_cast<uintptr_t>(address) % (kSize == 1 ? 8 : 16) == 0;
  }

  WEIGHTSYNC_DEVICE uint32_t operator[](int i) const {
    return static_cast<Bits<kSize>>(registers[i / kPerRegister] >> (i % kPerRegister * kSize * 8));
  }

  /// Elements must be set in ascending order of `i`.
  WEIGHTSYNC_DEVICE void set(int i, uint32_t bits) {
    uint32_t& held = registers[i / kPerRegister];
    held = i % kPerRegister == 0 ? bits : held | bits << (i % kPerRegister * kSize * 8);
  }

  WEIGHTSYNC_DEVICE void read(const std::byte* at, bool aligned) {
    if (!aligned) {
      WEIGHTSYNC_UNROLL
      for (int i = 0; i < kOctet; ++i) set(i, load<Bits<kSize>>(at + i * kSize));
    } else if constexpr (kSize == 1) {
      const auto both = load<uint64_t>(at);
      registers = {static_cast<uint32_t>(both), static_cast<uint32_t>(both >> 32)};
    } else {
      WEIGHTSYNC_UNROLL
      for (int half = 0; half < kSize / 2; ++half) {
        const Quad quad = load<Quad>(at + half * sizeof(Quad));
        WEIGHTSYNC_UNROLL
        for (int i = 0; i < 4; ++i) registers[half * 4 + i] = quad[i];
      }
    }
  }

  WEIGHTSYNC_DEVICE void write(std::byte* at, bool aligned) const {
    if (!aligned) {
      WEIGHTSYNC_UNROLL
      for (int i = 0; i < kOctet; ++i) store(at + i * kSize, static_cast<Bits<kSize>>((*this)[i]));
    } else if constexpr (kSize == 1) {
      store(at, registers[0] | uint64_t{registers[1]} << 32);
    } else {
      WEIGHTSYNC_UNROLL
      for (int half = 0; half < kSize / 2; ++half) store(at + half * sizeof(Quad), words(half));
    }
  }

  /// Returns eight 16-bit words for the digest. An octet of four-byte elements has two such halves.
  WEIGHTSYNC_DEVICE Quad words(int half) const {
    Quad quad;
    WEIGHTSYNC_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (kSize == 1) {
        quad[i] = (*this)[2 * i] | (*this)[2 * i + 1] << 16;
      } else {
        quad[i] = registers[half * 4 + i];
      }
    }
    return quad;
  }
};

template <int kSize>
WEIGHTSYNC_DEVICE Octet<4> widened(const Octet<kSize>& octet, DType dtype) {
  Octet<4> wide;
  if (kSize == 2 && dtype == DType::kF16) {
    WEIGHTSYNC_UNROLL
    for (int i = 0; i < kOctet; ++i) wide.set(i, scalar::widen_f16(octet[i]));
  } else {
    WEIGHTSYNC_UNROLL
    for (int i = 0; i < kOctet; ++i) wide.set(i, octet[i] << (32 - kSize * 8));
  }
  return wide;
}

/// Rounds an fp32 octet to `dtype`, and updates `peak` with its largest magnitude.
template <int kSize>
WEIGHTSYNC_DEVICE Octet<kSize> rounded(const Octet<4>& wide, DType dtype, uint32_t& peak) {
  WEIGHTSYNC_UNROLL
  for (int i = 0; i < kOctet; ++i) peak = std::max(peak, wide[i] & scalar::kMagnitude);
  if constexpr (kSize == 4) {
    return wide;
  } else {
    Octet<kSize> octet;
#if defined(__CUDACC__) && WEIGHTSYNC_ROUNDS_BY_CVT
    if (kSize == 2 && dtype == DType::kBF16 && peak <= scalar::kInfinity) {
      WEIGHTSYNC_UNROLL
      for (int i = 0; i < std::ssize(octet.registers); ++i) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;"
            : "=r"(octet.registers[i])
            : "f"(__uint_as_float(wide[2 * i + 1])), "f"(__uint_as_float(wide[2 * i])));
      }
      return octet;
    }
#endif
    if (dtype == DType::kF16) {
      WEIGHTSYNC_UNROLL
      for (int i = 0; i < kOctet; ++i) octet.set(i, scalar::round_to_f16(wide[i]));
    } else {
      WEIGHTSYNC_UNROLL
      for (int i = 0; i < kOctet; ++i) octet.set(i, scalar::round_to_bf16(wide[i]));
    }
    return octet;
  }
}

constexpr int kOctetsInBlock = kDigestBlock / kOctet;

/// Each register has two of kDigestKeys: their low bytes, and then their high bytes.
WEIGHTSYNC_TABLE auto kKeyBytes = [] {
  std::array<Quad, kDigestLanes * kOctetsInBlock> table{};
  for (size_t i = 0; i < kDigestKeys.size(); ++i) {
    const uint32_t key = static_cast<uint16_t>(kDigestKeys[i]);
    table[i / kOctet][i / 2 % 4] |= ((key & 0xff) | (key >> 8) << 16) << (i % 2 * 8);
  }
  return table;
}();

/// Adds two signed words times their keys' low bytes to `low`, and times their high bytes to
/// `high`.
WEIGHTSYNC_DEVICE void add_products(uint32_t words, uint32_t keys, uint32_t& low, uint32_t& high) {
#ifdef __CUDACC__
  asm("dp2a.lo.s32.u32 %0, %1, %2, %0;" : "+r"(low) : "r"(words), "r"(keys));
  asm("dp2a.hi.s32.s32 %0, %1, %2, %0;" : "+r"(high) : "r"(words), "r"(keys));
#else
  for (int i = 0; i < 2; ++i) {
    const int word = static_cast<int16_t>(words >> (16 * i));
    low += word * static_cast<uint8_t>(keys >> (8 * i));
    high += word * static_cast<int8_t>(keys >> (16 + 8 * i));
  }
#endif
}

/// `word` counts from the start of the digest block whose multipliers come first in `multipliers`.
template <int kSize>
WEIGHTSYNC_DEVICE void digest(const Octet<kSize>& octet, uint32_t word, const Quad* multipliers,
                              DigestSum& sum) {
  WEIGHTSYNC_UNROLL
  for (int half = 0; half < (kSize + 1) / 2; ++half) {
    const Quad words = octet.words(half);
    const uint32_t at = word / kOctet + half;
    const Quad multiplier = multipliers[at / kOctetsInBlock];
    WEIGHTSYNC_UNROLL
    for (int lane = 0; lane < kDigestLanes; ++lane) {
      const Quad keys = load<Quad>(&kKeyBytes[lane * kOctetsInBlock + at % kOctetsInBlock]);
      uint32_t low = 0;
      uint32_t high = 0;
      WEIGHTSYNC_UNROLL
      for (int i = 0; i < 4; ++i) add_products(words[i], keys[i], low, high);
      sum.lanes[lane] += (low + (high << 8)) * multiplier[lane];
    }
  }
}

}  // namespace weightsync::cuda
