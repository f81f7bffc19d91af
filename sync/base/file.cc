#include "sync/base/file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>

#include "sync/base/error.h"

namespace weightsync {

File::File(Path path, Mode mode) : path_(std::move(path)) {
  // O_NONBLOCK keeps a named pipe from hanging the open.
  const int flags = O_CLOEXEC | O_NONBLOCK | (mode == kRead ? O_RDONLY : O_WRONLY) |
                    (mode == kCreate ? O_CREAT | O_EXCL : 0);
  fd_ = Fd(open(path_.c_str(), flags, 0666));
  if (!fd_)
    throw system_failure(mode == kCreate ? "cannot create " : "cannot open ", path_.string());
}

int64_t File::size() const {
  struct stat status{};
  if (fstat(fd_.get(), &status) != 0) throw system_failure("cannot read ", path_.string());
  if (!S_ISREG(status.st_mode)) throw Error(cat(path_.string(), " is not a file"));
  return status.st_size;
}

std::shared_ptr<Mapping> File::map() const {
  size();
  return Mapping::copy_on_write(fd_);
}

void File::read(std::span<std::byte> into, int64_t offset) const {
  while (!into.empty()) {
    const ssize_t count = pread(fd_.get(), into.data(), into.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw system_failure("cannot read ", path_.string());
    if (count == 0) throw Error(cat(path_.string(), " is cut short"));
    into = into.subspan(count);
    offset += count;
  }
}

void File::write(std::span<const std::byte> bytes, int64_t offset) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(fd_.get(), bytes.data(), bytes.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) throw system_failure("cannot write ", path_.string());
    bytes = bytes.subspan(written);
    offset += written;
  }
}

void File::sync() {
  if (fsync(fd_.get()) == 0) return;
  const Error failure = system_failure("cannot sync ", path_.string());
  // Some network file systems have no such call for a folder.
  if (errno != EINVAL || !std::filesystem::is_directory(path_)) throw Error(failure);
}

std::string read_text(const Path& path, size_t limit) {
  const File file(path, File::kRead);
  const auto size = static_cast<size_t>(file.size());
  if (size > limit)
    throw Error(cat(path.string(), " is larger than the limit of ", limit, " bytes"));
  std::string text(size, ' ');
  file.read(std::as_writable_bytes(std::span(text)), 0);
  return text;
}

bool is_in_memory(const Path& path) {
  struct statfs system{};
  return statfs(path.c_str(), &system) == 0 && system.f_type == TMPFS_MAGIC;
}

std::vector<Path> entries_of(const Path& folder) {
  std::error_code code;
  std::vector<Path> entries(std::filesystem::directory_iterator(folder, code), {});
  if (code) throw Error(cat("cannot list ", folder.string(), ": ", code.message()));
  std::ranges::sort(entries);
  return entries;
}

}  // namespace weightsync
