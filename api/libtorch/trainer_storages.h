// The memory of the trainers in this process, which an engine that shares it must never write.
#pragma once

#include <algorithm>
#include <map>
#include <mutex>
#include <set>

namespace weightsync::libtorch {

/// Registers one publisher's storages. They are known by address only, so none is kept alive.
class TrainerStorages {
 public:
  TrainerStorages() = default;
  ~TrainerStorages() { replace({}); }
  TrainerStorages(const TrainerStorages&) = delete;
  TrainerStorages& operator=(const TrainerStorages&) = delete;

  void replace(std::set<const void*> storages) {
    const std::lock_guard lock(all().mutex);
    all().by_owner.erase(this);
    if (!storages.empty()) all().by_owner.emplace(this, std::move(storages));
  }

  static bool any_has(const void* storage) {
    const std::lock_guard lock(all().mutex);
    return std::ranges::any_of(all().by_owner,
                               [&](const auto& each) { return each.second.contains(storage); });
  }

 private:
  struct All {
    std::mutex mutex;
    std::map<const TrainerStorages*, std::set<const void*>> by_owner;
  };
  static All& all() {
    static auto& one = *new All;  // never destroyed, since a publisher may be a static too
    return one;
  }
};

}  // namespace weightsync::libtorch
