#pragma once

#include <memory>
#include <vector>

#include "sync/base/mapping.h"
#include "sync/gpu/stream.h"

namespace weightsync {

/// The captured bytes of one version. It does not change while anything holds a lease on it, except
/// that a GPU may still be filling it, from the front.
struct Snapshot {
  struct Progress {
    int64_t end = 0;  // this rank's bytes below it are there, once the mark has happened
    gpu::Mark mark;
  };

  uint64_t id = 0;  // unique within one publisher
  std::shared_ptr<Memory> memory;
  Fd file;  // of a snapshot that other processes may map
  std::vector<Progress> progress;

  /// What to wait for before reading up to `end`; null if nothing.
  const gpu::Event* mark_for(int64_t end) const {
    const auto found = std::ranges::lower_bound(progress, end, {}, &Progress::end);
    return progress.empty() ? nullptr : std::min(found, progress.end() - 1)->mark.get();
  }
};

}  // namespace weightsync
