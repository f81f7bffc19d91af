#include "cli/difference.h"

#include <cmath>
#include <iomanip>

#include "kernels/scalar.h"

namespace weightsync::cli {
namespace {

using Reader = double (*)(const TensorView& view, int64_t index);

template <typename T>
double read_as(const TensorView& view, int64_t index) {
  return static_cast<double>(scalar::read<T>(view.data, index));
}

Reader reader_for(DType dtype) {
  if (is_castable(dtype)) {
    return [](const TensorView& view, int64_t index) -> double {
      return scalar::load(view.data, view.dtype, index);
    };
  }
  static const std::map<DType, Reader> kReaders{
      {DType::kF64, read_as<double>},   {DType::kBool, read_as<uint8_t>},
      {DType::kU8, read_as<uint8_t>},   {DType::kI8, read_as<int8_t>},
      {DType::kU16, read_as<uint16_t>}, {DType::kI16, read_as<int16_t>},
      {DType::kU32, read_as<uint32_t>}, {DType::kI32, read_as<int32_t>},
      {DType::kU64, read_as<uint64_t>}, {DType::kI64, read_as<int64_t>}};
  const auto found = kReaders.find(dtype);
  return found == kReaders.end() ? nullptr : found->second;
}

}  // namespace

std::string Difference::text() const {
  if (changed == 0) return "the values are equal as numbers";
  return cat(changed, " of ", elements, " values, by ", std::setprecision(3), relative,
             " of its norm. The most is at ", to_string(at), ": ", std::setprecision(8), first,
             " and ", second);
}

Json Difference::json() const {
  if (changed == 0) return {{"elements", elements}, {"changed", 0}};
  return {{"elements", elements},
          {"changed", changed},
          {"relative", relative},
          {"at", at},
          {"values", {first, second}}};
}

std::optional<Difference> difference_between(const TensorView& first, const TensorView& second) {
  const Reader read_first = reader_for(first.dtype);
  const Reader read_second = reader_for(second.dtype);
  if (read_first == nullptr || read_second == nullptr) return std::nullopt;
  Difference found{.elements = first.count(), .at = first.shape};
  double largest = 0;
  int64_t place = 0;
  double norm = 0;
  double squares = 0;
  for (int64_t i = 0; i < found.elements; ++i) {
    const double a = read_first(first, i);
    const double b = read_second(second, i);
    if (std::isfinite(a)) norm += a * a;
    if (a == b || (std::isnan(a) && std::isnan(b))) continue;
    ++found.changed;
    const double gap = std::isnan(a - b) ? HUGE_VAL : std::abs(a - b);
    squares += gap * gap;
    if (gap > largest)
      std::tie(largest, place, found.first, found.second) = std::tuple(gap, i, a, b);
  }
  if (found.changed == 0) return found;
  found.relative = std::sqrt(squares / norm);
  for (size_t d = found.at.size(); d-- > 0; place /= first.shape[d])
    found.at[d] = place % first.shape[d];
  return found;
}

}  // namespace weightsync::cli
