#include "sync/base/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>

#include "sync/base/error.h"

namespace weightsync {
namespace {

int64_t size_of_file(const Fd& file) {
  struct stat status{};
  if (fstat(file.get(), &status) != 0) throw system_failure("cannot read a file's size");
  return status.st_size;
}

// mmap refuses a length of 0.
size_t mapped_length(int64_t size) {
  return std::max<int64_t>(size, 1);
}

}  // namespace

Mapping::Mapping(int fd, int64_t size, int flags)
    : Memory(static_cast<std::byte*>(
                 mmap(nullptr, mapped_length(size), PROT_READ | PROT_WRITE, flags, fd, 0)),
             size) {
  if (data() == MAP_FAILED) throw system_failure("cannot map ", size, " bytes");
}

Mapping::~Mapping() {
  munmap(data(), mapped_length(size()));
}

std::shared_ptr<Mapping> Mapping::anonymous(int64_t size) {
  std::shared_ptr<Mapping> mapping(new Mapping(-1, size, MAP_PRIVATE | MAP_ANONYMOUS));
  madvise(mapping->data(), size, MADV_HUGEPAGE);
  return mapping;
}

std::shared_ptr<Mapping> Mapping::shared(const Fd& file) {
  return std::shared_ptr<Mapping>(new Mapping(file.get(), size_of_file(file), MAP_SHARED));
}

std::shared_ptr<Mapping> Mapping::copy_on_write(const Fd& file) {
  return std::shared_ptr<Mapping>(
      new Mapping(file.get(), size_of_file(file), MAP_PRIVATE | MAP_NORESERVE));
}

void Mapping::forget_writes() {
  madvise(data(), size(), MADV_DONTNEED);
}

Fd create_memory_file(int64_t size) {
  Fd file(memfd_create("weightsync-snapshot", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || fchmod(file.get(), S_IRUSR | S_IWUSR) != 0 || ftruncate(file.get(), size) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    throw system_failure("cannot create ", size, " bytes of shared memory");
  }
  return file;
}

bool cannot_shrink(const Fd& file) {
  const int seals = fcntl(file.get(), F_GET_SEALS);
  return seals >= 0 && (seals & F_SEAL_SHRINK) != 0;
}

}  // namespace weightsync
