// Takes host memory only if the host has it, so that the kernel need not kill a process for it.
#pragma once

#include "sync/base/file.h"

namespace weightsync {

/// Returns how many more bytes this process can keep in memory. That is what the host has
/// available, or less if a cgroup limits the process. `root` is the folder that has proc/ and sys/.
int64_t available_host_memory(const Path& root = "/");

/// Returns memory that is about to be pinned. Throws unless 1 GiB stays available beside it. Small
/// sizes are not checked.
std::shared_ptr<Mapping> resident_memory(int64_t size);

/// Gives the heap's free pages back to the system, where the C library can.
void trim_heap();

}  // namespace weightsync
