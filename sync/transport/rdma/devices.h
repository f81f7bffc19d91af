// Chooses the network devices that UCX may use. UCX is never left to choose, because it would fall
// back on TCP, which is slow, and through which anyone who reaches the port can read the process's
// memory.
#pragma once

#include <set>
#include <string>

#include "sync/base/file.h"
#include "sync/base/json.h"

namespace weightsync {

struct RdmaDevices {
  /// From the slowest to the fastest.
  enum Kind : uint8_t {
    kNone,
    kLoopback,  // no RDMA: UCX uses TCP on loopback, or shared memory
    kSoftware,  // Soft-RoCE or SoftiWARP
    kCard
  };
  Kind kind = kNone;
  std::set<std::string> names;

  /// Returns the active devices of the fastest kind in `sysfs`, among those that `allowed` admits.
  /// `allowed` has the syntax of UCX_NET_DEVICES. Loopback is used only if it is exactly "lo".
  static RdmaDevices find(const Path& sysfs, const std::string& allowed);
  /// Calls `find` with the real folder and the real setting.
  static RdmaDevices in_sysfs();

  /// Returns the names, separated by a comma and a space.
  std::string list() const;
  /// Returns a text for reports, such as "UCX on mlx5_0, mlx5_1".
  std::string backend() const;
};

void to_json(Json& json, RdmaDevices::Kind kind);
void from_json(const Json& json, RdmaDevices::Kind& kind);
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RdmaDevices, kind, names)

}  // namespace weightsync
