// What this process uses: bytes on its sockets, descriptors, threads, CPU time and memory.
#pragma once

#include <cstdint>
#include <set>
#include <string>

namespace weightsync {

/// Totals since the process began. Bytes count both directions.
struct Traffic {
  int64_t collective_bytes = 0;  // on Unix sockets
  int64_t rounds = 0;            // how often it has sent on a Unix socket and then received
  int64_t call_bytes = 0;        // to and from `control_port`
  int64_t data_bytes = 0;        // on other TCP connections: weights and their frames
};

void set_control_port(int port);
Traffic traffic();
/// Returns the names in /proc/self/fd or /proc/self/task.
std::set<std::string> names_in(const std::string& folder);
double cpu_seconds();
int64_t peak_memory();

}  // namespace weightsync
