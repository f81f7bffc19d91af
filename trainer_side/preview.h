#pragma once

#include "trainer_side/plan/version_schema.h"
#include "weightsync/report.h"

namespace weightsync::trainer_side {

/// What a publish would do now.
struct Preview {
  SharedSchema schema;
  std::vector<EngineReport> engines;  // each with a full version's bytes
  std::map<std::string, std::string> left_behind;
  int64_t snapshot_bytes = 0;  // of this rank's share, or else of its bucket
  int snapshots = 1;           // that are in use in turn
};

}  // namespace weightsync::trainer_side
