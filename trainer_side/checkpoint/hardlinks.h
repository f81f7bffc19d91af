// Finds a file of frozen weights in other checkpoints, so that a new one can link to it.
#pragma once

#include <mutex>

#include "sync/checkpoint/listing.h"

namespace weightsync::trainer_side {

/// Thread-safe.
class Twins {
 public:
  /// Each is a checkpoint, or a folder of them.
  explicit Twins(const std::vector<Path>& places) {
    for (const Path& place : places) places_[place];
  }

  /// By the records alone, and by what `find` has learnt.
  bool may_have(const Stamp& stamp);
  /// One that is intact. Each is hashed once, for as long as it does not change.
  std::optional<Path> find(const Stamp& stamp);

 private:
  using Identity = std::array<int64_t, 5>;
  std::vector<std::pair<Path, Identity>> candidates(const Stamp& stamp);

  std::mutex mutex_;
  std::map<Path, std::vector<Listed>> places_;
  std::map<Identity, bool> is_intact_;
};

}  // namespace weightsync::trainer_side
