// Runs the CPU kernels' tasks on several threads.
#pragma once

#include <cstdint>
#include <functional>

namespace weightsync::cpu {

/// How many threads each of `sharers` processes should use, within the caller's CPU affinity.
int thread_share(int sharers = 1);

/// Calls `task` for each index below `count`, on the caller's thread and up to `threads - 1` of its
/// kept threads. The first exception stops the remaining tasks and is rethrown.
void parallel_for(int threads, int64_t count, const std::function<void(int64_t)>& task);

}  // namespace weightsync::cpu
