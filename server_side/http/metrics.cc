#include "server_side/http/metrics.h"

namespace weightsync::server_side {

std::string metrics_of(const Json& status) {
  std::string text;
  const auto add = [&](const std::string& name, const char* pointer, const char* help) {
    const Json::json_pointer at(pointer);
    const Json value = status.contains(at) ? status[at] : Json();
    const char* type = name.ends_with("_total") ? "counter" : "gauge";
    text +=
        cat("# HELP weightsync_", name, " ", help, "\n# TYPE weightsync_", name, " ", type, "\n");
    if (value.is_null()) return;
    const Json number = value.is_boolean() ? Json(value == true ? 1 : 0) : value;
    text += cat("weightsync_", name, " ", dump_json(number), "\n");
  };
  add("ready", "/ready", "Whether /ready answers 200.");
  add("version", "/version", "The step that is served.");
  add("trainer_connected", "/trainer_connected", "Whether a trainer has a live link.");
  add("last_update_timestamp_seconds", "/last_update/time", "When the weights last changed.");
  add("last_pause_seconds", "/last_update/pause_seconds", "How long that held pins up.");
  add("versions_total", "/totals/versions", "Versions committed.");
  add("rollbacks_total", "/totals/rollbacks", "Rollbacks.");
  add("failures_total", "/totals/failures", "Updates that failed.");
  add("received_bytes_total", "/totals/received_bytes", "Bytes of the versions staged.");
  add("stage_seconds_total", "/totals/stage_seconds", "Time spent receiving and verifying.");
  add("pause_seconds_total", "/totals/pause_seconds", "Time for which swaps held pins up.");
  if (!status.contains("follow")) return text;
  add("follower_behind", "/follow/behind", "Whether the newest version to follow is not served.");
  add("follower_versions_behind", "/follow/versions_behind",
      "Versions in the store after the one that is served.");
  return text;
}

}  // namespace weightsync::server_side
