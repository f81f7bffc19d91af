#pragma once

#include <memory>

#include "sync/mapping.h"
#include "sync/tensor_view.h"

namespace weightsync {

/// The captured bytes of one version. It does not change while anything holds a lease on it.
struct Snapshot {
  uint64_t id = 0;  // unique within one publisher
  std::shared_ptr<Mapping> memory;
  Fd file;  // of a snapshot that other processes may map
  Device device;
};

}  // namespace weightsync
