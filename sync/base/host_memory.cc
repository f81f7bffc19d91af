#include "sync/base/host_memory.h"

#include <malloc.h>

#include <algorithm>
#include <fstream>
#include <map>

#include "sync/base/error.h"

namespace weightsync {
namespace {

// Reads the lines of a name and a number, as in /proc/meminfo. A missing file has none.
std::map<std::string, int64_t> counters_in(const Path& path) {
  std::map<std::string, int64_t> counters;
  std::ifstream file(path);
  for (std::string name, unit; file >> name >> counters[name];) std::getline(file, unit);
  return counters;
}

// Version 1 and version 2 of cgroups have the same figures under different names.
struct CgroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* counter_prefix;
};
constexpr CgroupFiles kCgroupV1{"sys/fs/cgroup/memory", "memory.limit_in_bytes",
                                "memory.usage_in_bytes", "total_"};
constexpr CgroupFiles kCgroupV2{"sys/fs/cgroup", "memory.max", "memory.current", ""};

// The usage includes the page cache, which the kernel frees before it kills a process.
int64_t left_in_cgroup(const Path& folder, const CgroupFiles& files) {
  int64_t limit = 0;
  int64_t usage = 0;
  if (!(std::ifstream(folder / files.limit) >> limit)) return INT64_MAX;  // "max", or no such group
  std::ifstream(folder / files.usage) >> usage;
  std::map<std::string, int64_t> counters = counters_in(folder / "memory.stat");
  for (const char* name : {"active_file", "inactive_file"})
    usage -= counters[cat(files.counter_prefix, name)];
  return limit - std::max<int64_t>(usage, 0);
}

}  // namespace

int64_t available_host_memory(const Path& root) {
  const std::map<std::string, int64_t> host = counters_in(root / "proc/meminfo");
  int64_t bytes = host.contains("MemAvailable:") ? host.at("MemAvailable:") * 1024 : INT64_MAX;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controller, path; std::getline(groups, id, ':') &&
                                         std::getline(groups, controller, ':') &&
                                         std::getline(groups, path);) {
    if (!controller.empty() && controller != "memory") continue;
    const CgroupFiles& files = controller.empty() ? kCgroupV2 : kCgroupV1;
    Path folder = root / files.mount;
    bytes = std::min(bytes, left_in_cgroup(folder, files));
    for (const Path& part : Path(path).relative_path())
      bytes = std::min(bytes, left_in_cgroup(folder /= part, files));
  }
  return bytes;
}

// A host's workers all allocate at the same moment. So the pages are touched a step at a time, and
// each step checks again, which sees what the others have taken.
std::shared_ptr<Mapping> resident_memory(int64_t size) {
  constexpr int64_t kStep = 64 << 20;
  constexpr int64_t kLeftAvailable = 1 << 30;
  constexpr int64_t kPageBytes = 4096;
  if (size <= kStep) return Mapping::anonymous(size);
  std::shared_ptr<Mapping> memory;
  for (int64_t done = 0; done < size; done += kStep) {
    const int64_t usable = std::max<int64_t>(available_host_memory() - kLeftAvailable, 0);
    if (size - done > usable) {
      throw Error(cat("the host has too little free memory to pin ", size >> 20,
                      " MiB: it can spare ", (done + usable) >> 20, " MiB"));
    }
    if (!memory) memory = Mapping::anonymous(size);
    for (int64_t at = done; at < std::min(done + kStep, size); at += kPageBytes)
      memory->data()[at] = std::byte{0};
  }
  return memory;
}

void trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace weightsync
