// Types that describe a tensor, independent of any framework.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace weightsync {

using Shape = std::vector<int64_t>;

enum class DType : uint8_t {
  kF32,
  kBF16,
  kF16,
  kF64,
  kF8E4M3,
  kF8E5M2,
  kC64,
  kBool,
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kU64,
  kI64,
  kF8E8M0,
  kF8E4M3Fnuz,
  kF8E5M2Fnuz,
  kF4x2,  // an element is a byte with two 4-bit floats, as in torch's float4_e2m1fn_x2
};

struct Device {
  enum Type : uint8_t { kCpu, kCuda };
  Type type = kCpu;
  int index = 0;

  bool is_gpu() const { return type == kCuda; }
  std::string name() const { return is_gpu() ? "cuda:" + std::to_string(index) : "the CPU"; }
  bool operator==(const Device&) const = default;
};

/// A box within a tensor: in dimension d, `extents[d]` elements from `offsets[d]` on.
struct Region {
  Shape offsets;
  Shape extents;

  bool operator==(const Region&) const = default;
};

}  // namespace weightsync
