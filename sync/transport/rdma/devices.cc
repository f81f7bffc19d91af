#include "sync/transport/rdma/devices.h"

#include <fstream>
#include <sstream>

#include "sync/base/enum_names.h"
#include "sync/base/environment.h"

namespace weightsync {
namespace {

constexpr std::array<std::string_view, 4> kKindNames{"none", "loopback", "software", "card"};

// The setting is "all", or a list such as "mlx5_0:1,mlx5_1:1". A leading "^" negates the list.
bool admits(const std::string& allowed, const std::string& device) {
  if (allowed == "all") return true;
  const bool is_negated = allowed.starts_with('^');
  std::istringstream list(allowed.substr(is_negated ? 1 : 0));
  for (std::string entry; std::getline(list, entry, ',');) {
    if (entry == device || entry == device + ":1") return !is_negated;
  }
  return is_negated;
}

// NIXL uses only the first port of a device.
bool has_active_port(const Path& device) {
  std::string state;
  std::getline(std::ifstream(device / "ports/1/state"), state);
  return state.ends_with(" ACTIVE");
}

}  // namespace

RdmaDevices RdmaDevices::find(const Path& sysfs, const std::string& allowed) {
  if (allowed == "lo") return {kLoopback, {allowed}};
  RdmaDevices found;
  std::error_code unreadable;
  for (const Path& device : std::filesystem::directory_iterator(sysfs, unreadable)) {
    if (!admits(allowed, device.filename()) || !has_active_port(device)) continue;
    const bool is_card = std::filesystem::exists(device / "device", unreadable) &&
                         !std::filesystem::exists(device / "parent", unreadable);
    const Kind kind = is_card ? kCard : kSoftware;
    if (kind > found.kind) found = {kind};
    if (kind == found.kind) found.names.insert(device.filename());
  }
  return found;
}

RdmaDevices RdmaDevices::in_sysfs() {
  return find("/sys/class/infiniband", environment_variable("UCX_NET_DEVICES", "all"));
}

std::string RdmaDevices::list() const {
  std::string text;
  for (const std::string& name : names) text += cat(text.empty() ? "" : ", ", name);
  return text;
}

std::string RdmaDevices::backend() const {
  return cat("UCX on ", list(),
             kind == kLoopback   ? " (TCP or shared memory, not RDMA)"
             : kind == kSoftware ? " (RDMA in software)"
                                 : "");
}

void to_json(Json& json, RdmaDevices::Kind kind) {
  json = kKindNames.at(kind);
}

void from_json(const Json& json, RdmaDevices::Kind& kind) {
  kind = enum_named<RdmaDevices::Kind>(kKindNames, json.get<std::string>(), "the kind of device");
}

}  // namespace weightsync
