#include "trainer_side/checkpoint/folder_lock.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <mutex>
#include <set>

#include "kernels/digest.h"
#include "sync/base/error.h"

namespace weightsync::trainer_side {
namespace {

constexpr const char* kLockFile = ".weightsync-lock";

// The descriptors that hold locks. A forked child closes them at once.
struct LockDescriptors {
  static LockDescriptors& of_this_process() {
    static LockDescriptors* const all = [] {
      pthread_atfork([] { of_this_process().mutex.lock(); },
                     [] { of_this_process().mutex.unlock(); },
                     [] {
                       for (Fd* each : of_this_process().held) *each = Fd();
                       of_this_process().mutex.unlock();
                     });
      return new LockDescriptors;  // leaked, so that it outlives static destructors
    }();
    return *all;
  }

  std::mutex mutex;
  std::set<Fd*> held;
};

Error another_writer_in(const Path& folder) {
  return {Error::kCheckpoint, cat("another writer is saving to ", folder.string(),
                                  ". End it, or save to another folder")};
}

}  // namespace

class FolderLock::Descriptor {
 public:
  Descriptor(const Path& path, int flags) {
    const std::lock_guard lock(LockDescriptors::of_this_process().mutex);
    LockDescriptors::of_this_process().held.insert(&fd_);
    fd_ = Fd(open(path.c_str(), flags | O_CLOEXEC, 0666));
  }
  // Unlocks before closing, because a child that is about to exec still shares the lock.
  ~Descriptor() {
    struct flock everything{.l_type = F_UNLCK};
    fcntl(get(), F_OFD_SETLK, &everything);
    flock(get(), LOCK_UN);
    const std::lock_guard lock(LockDescriptors::of_this_process().mutex);
    LockDescriptors::of_this_process().held.erase(&fd_);
    fd_ = Fd();
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  int get() const { return fd_.get(); }

 private:
  Fd fd_;
};

FolderLock::FolderLock(Path folder) : folder_(std::move(folder)) {
  renew();
}

FolderLock::~FolderLock() {
  parent_.reset();
  if (has_its_file()) unlink((folder_ / kLockFile).c_str());
}

bool FolderLock::has_its_file() const {
  struct stat held{};
  struct stat named{};
  return file_ && fstat(file_->get(), &held) == 0 &&
         stat((folder_ / kLockFile).c_str(), &named) == 0 && held.st_dev == named.st_dev &&
         held.st_ino == named.st_ino;
}

void FolderLock::renew() {
  if (has_its_file()) return;
  try {
    lock_file();
    lock_name();
  } catch (...) {
    file_.reset();
    throw;
  }
}

void FolderLock::lock_file() {
  // A writer that leaves removes the file, perhaps between our opening and our locking it.
  for (int attempt = 0; attempt < 10; ++attempt) {
    file_.reset();
    file_ = std::make_unique<Descriptor>(folder_ / kLockFile, O_RDWR | O_CREAT | O_NOFOLLOW);
    if (file_->get() < 0) throw system_failure("cannot write in ", folder_.string());
    const bool is_locked = flock(file_->get(), LOCK_EX | LOCK_NB) == 0;
    if (!is_locked && errno == EWOULDBLOCK) break;
    if (!is_locked || has_its_file()) return;
  }
  throw another_writer_in(folder_);
}

// Locks one byte of the parent, at an offset hashed from the folder's name. A directory allows only
// shared locks, so this checks for another holder first. The lock file keeps two writers from doing
// that at once.
void FolderLock::lock_name() {
  const Path folder = std::filesystem::canonical(folder_);
  const std::string hash = Hasher().add(folder.filename().native()).hex();
  const struct flock shared{.l_type = F_RDLCK,
                            .l_whence = SEEK_SET,
                            .l_start = std::stoll(hash.substr(0, 15), nullptr, 16),
                            .l_len = 1};
  parent_.reset();
  auto parent = std::make_unique<Descriptor>(folder.parent_path(), O_RDONLY | O_DIRECTORY);
  struct flock other = shared;
  other.l_type = F_WRLCK;
  if (fcntl(parent->get(), F_OFD_GETLK, &other) == 0 && other.l_type != F_UNLCK)
    throw another_writer_in(folder_);
  if (fcntl(parent->get(), F_OFD_SETLK, &shared) == 0) parent_ = std::move(parent);
}

}  // namespace weightsync::trainer_side
