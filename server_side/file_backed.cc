#include "server_side/file_backed.h"

#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cstring>
#include <fstream>
#include <map>
#include <sstream>
#include <string>

#include "sync/error.h"

namespace weightsync::server_side {
namespace {

std::map<uintptr_t, uintptr_t> ranges_unsafe_to_write() {
  std::map<uintptr_t, uintptr_t> begins_by_end;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    uintptr_t begin = 0;
    uintptr_t end = 0;
    char dash = 0;
    std::string access;
    std::istringstream(line) >> std::hex >> begin >> dash >> end >> access;
    // Memory that processes share on purpose shows as a deleted file.
    const bool reaches_file = access.ends_with('s') && !line.ends_with("(deleted)");
    if (access.starts_with("r-") || reaches_file) begins_by_end[end] = begin;
  }
  return begins_by_end;
}

// In one step, so that threads may go on reading.
void replace_with_copy(uintptr_t begin, uintptr_t end) {
  const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  void* target = std::bit_cast<void*>(begin / page * page);
  const size_t size = ((end + page - 1) / page - begin / page) * page;
  void* copy = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (copy == MAP_FAILED) throw system_failure("cannot copy ", size, " bytes out of a mapped file");
  std::memcpy(copy, target, size);
  if (mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, target) != MAP_FAILED) return;
  munmap(copy, size);
  throw system_failure("cannot detach the weights from their mapped file");
}

}  // namespace

void detach_from_files(const std::vector<std::pair<uintptr_t, size_t>>& spans) {
  const auto begins_by_end = ranges_unsafe_to_write();
  for (const auto& [address, size] : spans) {
    const auto range = begins_by_end.upper_bound(address);
    if (range != begins_by_end.end() && range->second < address + size)
      replace_with_copy(address, address + size);
  }
}

}  // namespace weightsync::server_side
