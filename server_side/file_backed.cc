#include "server_side/file_backed.h"

#include <fstream>
#include <map>
#include <sstream>
#include <string>

namespace weightsync {

std::vector<bool> unsafe_to_write(const std::vector<uintptr_t>& addresses) {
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
  std::vector<bool> unsafe;
  for (const uintptr_t address : addresses) {
    const auto range = begins_by_end.upper_bound(address);
    unsafe.push_back(range != begins_by_end.end() && range->second <= address);
  }
  return unsafe;
}

}  // namespace weightsync
