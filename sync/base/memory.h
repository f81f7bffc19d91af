// The base class of all memory that weightsync owns, and the alignment of tensors in it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "weightsync/tensor.h"

namespace weightsync {

/// Tensors in our own memory start on a cache line, which streaming stores need.
constexpr int64_t kAlignment = 64;
constexpr int64_t align_up(int64_t offset) {
  return (offset + kAlignment - 1) / kAlignment * kAlignment;
}

/// Owns memory, on the host or on a GPU.
class Memory {
 public:
  virtual ~Memory() = default;
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  std::byte* data() const { return data_; }
  int64_t size() const { return size_; }
  Device device() const { return device_; }

  /// Discards the private pages of a copy-on-write mapping, so that it shows its file again.
  virtual void forget_writes() {}

 protected:
  Memory(std::byte* data, int64_t size, Device device = {})
      : data_(data), size_(size), device_(device) {}

 private:
  std::byte* data_;
  int64_t size_;
  Device device_;
};

}  // namespace weightsync
