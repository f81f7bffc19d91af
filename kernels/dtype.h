// The sizes, names and classes of dtypes.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "weightsync/tensor.h"

namespace weightsync {

/// Whether `dtype` is a valid value of the enum.
bool exists(DType dtype);

/// Bytes per element.
int64_t size_of(DType dtype);

/// The name that safetensors gives the dtype, such as "BF16". Digests and the wire use it too.
std::string_view name_of(DType dtype);
std::optional<DType> dtype_named(std::string_view name);

/// The kernels convert among fp32, bf16 and fp16. Every other dtype is only ever copied.
constexpr bool is_castable(DType dtype) {
  return dtype == DType::kF32 || dtype == DType::kBF16 || dtype == DType::kF16;
}

constexpr bool is_float8(DType dtype) {
  return dtype == DType::kF8E4M3 || dtype == DType::kF8E5M2 || dtype == DType::kF8E8M0 ||
         dtype == DType::kF8E4M3Fnuz || dtype == DType::kF8E5M2Fnuz;
}

}  // namespace weightsync
