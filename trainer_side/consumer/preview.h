// The result of Publisher::preview.
#pragma once

#include "sync/protocol/messages.h"
#include "trainer_side/plan/version_schema.h"
#include "weightsync/report.h"

namespace weightsync::trainer_side {

/// What a publish would do now.
struct Preview {
  SharedSchema schema;
  std::vector<EngineReport> engines;  // each with the bytes of a full version
  /// These are keyed by an engine's name. The first has only engines with two transports.
  std::map<std::string, std::map<std::string, int64_t>> bytes_by_transport;
  std::map<std::string, std::vector<WorkerStaging>> staging;
  std::map<std::string, std::string> left_behind;
  int64_t snapshot_bytes = 0;  // of this rank's shards, or of one bucket if there is no snapshot
  int snapshots = 1;           // how many snapshots are used alternately
};

}  // namespace weightsync::trainer_side
