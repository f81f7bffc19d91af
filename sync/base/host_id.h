// Tells hosts apart.
#pragma once

#include <unistd.h>

#include <array>
#include <fstream>
#include <string>

namespace weightsync {

using HostId = std::array<char, 36>;

/// Returns an id that all processes of this host share, also across its containers.
inline HostId host_id() {
  HostId id{};
  std::ifstream("/proc/sys/kernel/random/boot_id").read(id.data(), std::ssize(id));
  return id;
}

inline std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace weightsync
