// Host memory from mmap, and the memfd files through which processes share it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "sync/base/fd.h"
#include "sync/base/memory.h"

namespace weightsync {

/// Owns mapped host memory.
class Mapping final : public Memory {
 public:
  /// Maps zero-filled memory, in huge pages if the system provides them.
  static std::shared_ptr<Mapping> anonymous(int64_t size);
  /// Maps the whole file. Writes go through to the file.
  static std::shared_ptr<Mapping> shared(const Fd& file);
  /// Maps the whole file. Writes stay in this process, and a page that was written no longer shows
  /// changes to the file.
  static std::shared_ptr<Mapping> copy_on_write(const Fd& file);

  ~Mapping() override;
  void forget_writes() override;

 private:
  Mapping(int fd, int64_t size, int flags);
};

/// Creates a memfd whose size is sealed. Only this user can open it, and it does not count against
/// the size of /dev/shm.
Fd create_memory_file(int64_t size);
/// Returns whether `file` is sealed against truncation, which makes a mapping of it safe to read.
bool cannot_shrink(const Fd& file);

}  // namespace weightsync
