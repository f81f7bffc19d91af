// A snapshot is the buffer into which a trainer captures a version, and from which it is sent. A
// worker that passes a version on sends from its staging buffer in the same way.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "sync/base/mapping.h"
#include "sync/base/watermark.h"
#include "sync/gpu/stream.h"

namespace weightsync {

/// The captured bytes of one version. A lease is a shared_ptr that keeps the snapshot from being
/// reused. The bytes do not change while anything holds a lease, except that the capture may still
/// be filling them from front to back.
struct Snapshot {
  struct Progress {
    int64_t end = 0;  // this rank's bytes below `end` are ready once `mark` has completed
    gpu::SharedEvent mark;
  };

  /// What a transport keeps about the memory for as long as the snapshot lives.
  struct Registration {
    std::mutex mutex;
    std::shared_ptr<void> state;
  };

  uint64_t id = 0;  // unique within one publisher
  std::shared_ptr<Memory> memory;
  Fd file;                                   // set if other processes may map the snapshot
  std::vector<Progress> progress;            // of a capture on a GPU
  std::shared_ptr<const Watermark> written;  // set if it is sent during a capture on the CPU
  /// Set for a worker's staging buffer, which is filled in any order while it is sent on. Only the
  /// bytes of a shipment's chunks are ready.
  bool is_staging_buffer = false;
  std::shared_ptr<Registration> registration = std::make_shared<Registration>();

  /// Returns the event to wait for before reading up to `end`, or null if no wait is needed.
  const gpu::Event* event_for(int64_t end) const {
    const auto found = std::ranges::lower_bound(progress, end, {}, &Progress::end);
    return progress.empty() ? nullptr : std::min(found, progress.end() - 1)->mark.get();
  }
  bool is_captured_up_to(int64_t end) const {
    if (written) return written->reaches(end);
    const gpu::Event* captured = event_for(end);
    return captured == nullptr || captured->is_complete();
  }
};

}  // namespace weightsync
