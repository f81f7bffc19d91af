#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "sync/fd.h"

namespace weightsync {

/// Tensors in our own memory start on a cache line, which streaming stores need.
constexpr int64_t kAlignment = 64;
constexpr int64_t align_up(int64_t offset) {
  return (offset + kAlignment - 1) / kAlignment * kAlignment;
}

/// Owns mapped host memory.
class Mapping {
 public:
  /// Zeros, in huge pages where the system gives them.
  static std::shared_ptr<Mapping> anonymous(int64_t size);
  /// The whole file. Writes reach it.
  static std::shared_ptr<Mapping> shared(const Fd& file);
  /// The whole file. Writes stay in this process, and hide later changes to the pages written.
  static std::shared_ptr<Mapping> copy_on_write(const Fd& file);

  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  std::byte* data() const { return data_; }
  int64_t size() const { return size_; }

  /// Makes a copy-on-write mapping show its file again.
  void forget_writes();

 private:
  Mapping(int fd, int64_t size, int flags);

  std::byte* data_;
  int64_t size_;
};

/// A file in memory whose size can never change. It takes no room in /dev/shm.
Fd create_memory_file(int64_t size);
/// Whether a mapping of `file` is safe from the file being cut short under it.
bool cannot_shrink(const Fd& file);

}  // namespace weightsync
