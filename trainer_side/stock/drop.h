#pragma once

#include "sync/file.h"
#include "sync/json.h"
#include "sync/snapshot_reader.h"
#include "trainer_side/stock/named.h"

namespace weightsync::trainer_side::stock {

/// The folders that versions are left in, for engines to load. They hold only the weights.
class Drop {
 public:
  /// With no `root`, they are in a temporary folder that ends with this.
  explicit Drop(Path root) : root_(std::move(root)), is_temporary_(root_.empty()) {}
  ~Drop();
  Drop(const Drop&) = delete;
  Drop& operator=(const Drop&) = delete;

  static bool may_have_made(const Path& folder) {
    return folder.filename().string().starts_with(kPrefix);
  }
  bool is_temporary() const { return is_temporary_; }

  void begin();
  /// The tensors lie in `memory`.
  void add(const std::vector<Named>& tensors, const std::shared_ptr<Memory>& memory);
  Path finish();
  /// Removes every folder but these.
  void keep_only(const std::vector<Path>& folders) const;

 private:
  static constexpr std::string_view kPrefix = "weightsync-version-";

  Path root_;
  bool is_temporary_;
  Path folder_;
  Json files_;  // of each name
  int count_ = 0;
  SnapshotReader reader_;
};

}  // namespace weightsync::trainer_side::stock
