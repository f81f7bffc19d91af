// Tells which processes can share memory.
#pragma once

#include <unistd.h>

#include <filesystem>

#include "kernels/digest.h"
#include "sync/base/host_id.h"

namespace weightsync {

/// Processes with equal localities run as one user in one network namespace of one host, so they
/// can pass descriptors over an abstract Unix socket.
using Locality = uint64_t;

inline Locality own_locality() {
  const HostId host = host_id();
  std::error_code unreadable;
  const std::string network = std::filesystem::read_symlink("/proc/self/ns/net", unreadable);
  return Hasher()
      .add(std::string_view(host.data(), host.size()))
      .add(network)
      .add(geteuid())
      .digest()
      .low;
}

}  // namespace weightsync
