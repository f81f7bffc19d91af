// The result of Publisher::preview.
#pragma once

#include "trainer_side/plan/version_schema.h"
#include "weightsync/report.h"

namespace weightsync::trainer_side {

/// What a publish would do now.
struct Preview {
  SharedSchema schema;
  std::vector<EngineReport> engines;  // each with the bytes of a full version
  std::map<std::string, std::string> left_behind;
  int64_t snapshot_bytes = 0;  // of this rank's shards, or of one bucket if there is no snapshot
  int snapshots = 1;           // how many snapshots are used alternately
};

}  // namespace weightsync::trainer_side
