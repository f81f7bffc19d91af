#include "kernels/dtype.h"

#include <array>

namespace weightsync {
namespace {

struct Row {
  std::string_view name;
  int64_t size;
};

// In the order of the enum.
constexpr std::array<Row, 20> kRows{
    {{"F32", 4},     {"BF16", 2},    {"F16", 2},         {"F64", 8},         {"F8_E4M3", 1},
     {"F8_E5M2", 1}, {"C64", 8},     {"BOOL", 1},        {"U8", 1},          {"I8", 1},
     {"U16", 2},     {"I16", 2},     {"U32", 4},         {"I32", 4},         {"U64", 8},
     {"I64", 8},     {"F8_E8M0", 1}, {"F8_E4M3FNUZ", 1}, {"F8_E5M2FNUZ", 1}, {"F4", 1}}};

}  // namespace

bool exists(DType dtype) {
  return static_cast<size_t>(dtype) < kRows.size();
}

int64_t size_of(DType dtype) {
  return kRows[static_cast<size_t>(dtype)].size;
}

std::string_view name_of(DType dtype) {
  return kRows[static_cast<size_t>(dtype)].name;
}

std::optional<DType> dtype_named(std::string_view name) {
  for (size_t i = 0; i < kRows.size(); ++i) {
    if (kRows[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

}  // namespace weightsync
