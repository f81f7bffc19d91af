#include "sync/tensor/tensor_view.h"

#include <cstring>
#include <mutex>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/parallel.h"

namespace weightsync {
namespace {

// Calls copy(address in the view, offset among the packed bytes, size) for each contiguous run.
template <typename Copy>
void for_each_run(const TensorView& view, int64_t first, int64_t n, const Copy& copy) {
  const int64_t size = size_of(view.dtype);
  if (n == 0) return;
  if (view.is_contiguous()) return copy(view.data + first * size, 0, n * size);
  const int64_t width = view.shape.back();
  const int64_t step = view.strides.back();
  for (int64_t done = 0; done < n;) {
    int64_t index = first + done;
    const int64_t in_row = std::min(n - done, width - index % width);
    std::byte* at = view.data;
    for (size_t d = view.shape.size(); d-- > 0; index /= view.shape[d]) {
      at += index % view.shape[d] * view.strides[d] * size;
    }
    const auto each = [&](int64_t bytes) {
      for (int64_t i = 0; i < in_row; ++i) copy(at + i * step * bytes, (done + i) * bytes, bytes);
    };
    if (step == 1) {
      copy(at, done * size, in_row * size);
    } else {
      // A constant size lets the compiler inline the memcpy.
      size == 2 ? each(2) : size == 4 ? each(4) : each(size);
    }
    done += in_row;
  }
}

}  // namespace

int64_t element_count(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

std::string to_string(const Shape& shape) {
  std::string text;
  for (const int64_t extent : shape) text += (text.empty() ? "" : ", ") + std::to_string(extent);
  return "[" + text + "]";
}

Shape strides_of(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t d = shape.size(); d-- > 1;) strides[d - 1] = strides[d] * shape[d];
  return strides;
}

TensorView TensorView::contiguous(std::byte* data, DType dtype, Shape shape) {
  Shape strides = strides_of(shape);
  return {data, dtype, std::move(shape), std::move(strides), {}};
}

bool TensorView::is_contiguous() const {
  int64_t expected = 1;
  for (size_t d = shape.size(); d-- > 0; expected *= shape[d]) {
    if (shape[d] != 1 && strides[d] != expected) return count() == 0;
  }
  return true;
}

void TensorView::read(int64_t first, int64_t n, std::byte* out) const {
  for_each_run(*this, first, n, [&](const std::byte* at, int64_t offset, int64_t size) {
    std::memcpy(out + offset, at, size);
  });
}

void TensorView::write(int64_t first, int64_t n, const std::byte* in) const {
  for_each_run(*this, first, n, [&](std::byte* at, int64_t offset, int64_t size) {
    std::memcpy(at, in + offset, size);
  });
}

std::vector<ElementRange> element_ranges_of(const std::vector<TensorView>& views) {
  constexpr int64_t kLongest = 512 << 10;
  std::vector<ElementRange> element_ranges;
  for (size_t i = 0; i < views.size(); ++i) {
    const int64_t count = views[i].count();
    for (int64_t first = 0; first < count; first += kLongest)
      element_ranges.push_back({i, first, std::min(kLongest, count - first)});
  }
  return element_ranges;
}

std::vector<DigestSum> sum_tensors(const std::vector<TensorView>& views,
                                   std::span<const RegionMap> regions) {
  const std::vector<ElementRange> element_ranges = element_ranges_of(views);
  std::vector<DigestSum> sums(views.size());
  std::mutex mutex;
  cpu::parallel_for(cpu::thread_share(), std::ssize(element_ranges), [&](int64_t i) {
    const auto [tensor, first, count, unused] = element_ranges[i];
    const TensorView& view = views[tensor];
    const std::byte* data = view.data + first * size_of(view.dtype);
    std::vector<std::byte> packed;
    if (!view.is_contiguous()) {
      packed.resize(count * size_of(view.dtype));
      view.read(first, count, packed.data());
      data = packed.data();
    }
    const DigestSum sum = regions.empty() ? cpu::digest(data, view.dtype, first, count)
                                          : regions[tensor].sum(data, view.dtype, first, count);
    const std::lock_guard lock(mutex);
    sums[tensor] += sum;
  });
  return sums;
}

}  // namespace weightsync
