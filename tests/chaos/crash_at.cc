// Preloaded into a trainer, this ends the process just before a chosen change to the file system.
#include <dlfcn.h>
#include <linux/capability.h>
#include <sys/syscall.h>
#include <sys/types.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>

#pragma GCC visibility push(default)

namespace {

std::atomic<int> changes_left = -1;

template <typename Result, typename... Arguments>
Result call_unless_it_crashes(const char* name, Arguments... arguments) {
  if (changes_left >= 0 && changes_left.fetch_sub(1) == 0) raise(SIGKILL);
  return reinterpret_cast<Result (*)(Arguments...)>(dlsym(RTLD_NEXT, name))(arguments...);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

/// With a negative count, the process never crashes.
void crash_after(int changes) {
  changes_left = changes;
}

/// Makes root obey the modes of files, as other users must. Returns 0 if that has worked.
int drop_capabilities() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> none{};
  return static_cast<int>(syscall(SYS_capset, &header, none.data()));
}

int mkdir(const char* path, mode_t mode) {
  return call_unless_it_crashes<int>("mkdir", path, mode);
}
int rename(const char* from, const char* to) {
  return call_unless_it_crashes<int>("rename", from, to);
}
int remove(const char* path) {
  return call_unless_it_crashes<int>("remove", path);
}
int symlink(const char* target, const char* at) noexcept {
  return call_unless_it_crashes<int>("symlink", target, at);
}
ssize_t pwrite(int file, const void* bytes, size_t count, off_t offset) {
  return call_unless_it_crashes<ssize_t>("pwrite", file, bytes, count, offset);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

#pragma GCC visibility pop
