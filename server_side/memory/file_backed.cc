#include "server_side/memory/file_backed.h"

#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cstring>
#include <fstream>
#include <functional>
#include <map>
#include <sstream>
#include <string>

#include "sync/base/error.h"

namespace weightsync::server_side {
namespace {

using Spans = std::vector<std::pair<uintptr_t, size_t>>;
using Ranges = std::map<uintptr_t, uintptr_t>;  // maps each range's end to its beginning

struct Mapped {
  bool is_readable = false;
  bool is_read_only = false;
  bool reaches_file = false;
};

// Returns the wanted address ranges of this process, with adjacent ranges joined.
Ranges ranges_where(const std::function<bool(const Mapped&)>& is_wanted) {
  Ranges ranges;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    uintptr_t begin = 0;
    uintptr_t end = 0;
    char dash = 0;
    std::string access;
    std::istringstream(line) >> std::hex >> begin >> dash >> end >> access;
    // Memory that processes share on purpose shows as a deleted file.
    const bool reaches_file = access.ends_with('s') && !line.ends_with("(deleted)");
    if (!is_wanted({access.starts_with('r'), access.starts_with("r-"), reaches_file})) continue;
    const auto before = ranges.extract(begin);
    ranges[end] = before ? before.mapped() : begin;
  }
  return ranges;
}

// Replaces the pages with a private copy in one atomic step, so that other threads can keep
// reading.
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

void detach(const Spans& spans, const Ranges& ranges) {
  for (const auto& [address, size] : spans) {
    const auto range = ranges.upper_bound(address);
    if (range != ranges.end() && range->second < address + size)
      replace_with_copy(address, address + size);
  }
}

}  // namespace

void detach_from_files(const Spans& spans) {
  detach(spans, ranges_where([](const Mapped& it) { return it.is_read_only || it.reaches_file; }));
}

void detach_memory(const std::byte* data, size_t size) {
  const auto address = std::bit_cast<uintptr_t>(data);
  replace_with_copy(address, address + size);
}

void detach_read_only(const Spans& spans) {
  detach(spans, ranges_where(&Mapped::is_read_only));
}

std::optional<size_t> first_unreadable(const Spans& spans) {
  const Ranges ranges = ranges_where(&Mapped::is_readable);
  for (size_t i = 0; !ranges.empty() && i < spans.size(); ++i) {
    const auto [address, size] = spans[i];
    const auto range = ranges.upper_bound(address);
    if (range == ranges.end() || range->second > address || range->first - address < size) return i;
  }
  return std::nullopt;
}

}  // namespace weightsync::server_side
