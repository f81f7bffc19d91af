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
  /// Zeros, in huge pages where the system gives them.
  static std::shared_ptr<Mapping> anonymous(int64_t size);
  /// The whole file. Writes reach it.
  static std::shared_ptr<Mapping> shared(const Fd& file);
  /// The whole file. Writes stay in this process, and hide later changes to the pages written.
  static std::shared_ptr<Mapping> copy_on_write(const Fd& file);

  ~Mapping() override;
  void forget_writes() override;

 private:
  Mapping(int fd, int64_t size, int flags);
};

/// A file in memory whose size can never change. It is private to the user, and takes no room in
/// /dev/shm.
Fd create_memory_file(int64_t size);
/// Whether a mapping of `file` is safe from the file being cut short under it.
bool cannot_shrink(const Fd& file);

}  // namespace weightsync
