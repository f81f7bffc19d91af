// Tells hosts apart.
#pragma once

#include <array>
#include <fstream>

namespace weightsync {

using HostId = std::array<char, 36>;

/// Returns an id that all processes of this host share, also across its containers.
inline HostId host_id() {
  HostId id{};
  std::ifstream("/proc/sys/kernel/random/boot_id").read(id.data(), std::ssize(id));
  return id;
}

}  // namespace weightsync
