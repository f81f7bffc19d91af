#pragma once

#include "sync/base/file.h"
#include "sync/base/json.h"
#include "sync/transport/snapshot_reader.h"
#include "trainer_side/gathered/stock/named_tensor.h"

namespace weightsync::trainer_side::stock {

/// The folders that versions are left in, for engines to load. They hold only the weights.
class HandoffDir {
 public:
  /// With no `root`, they are in a temporary folder that ends with this.
  explicit HandoffDir(Path root) : root_(std::move(root)), is_temporary_(root_.empty()) {}
  ~HandoffDir();
  HandoffDir(const HandoffDir&) = delete;
  HandoffDir& operator=(const HandoffDir&) = delete;

  static bool may_have_made(const Path& folder) {
    return folder.filename().string().starts_with(kPrefix) || folder.filename() == kLink;
  }
  bool is_temporary() const { return is_temporary_; }

  /// SGLang takes the path that it loads as its model's name. So it gets every version through one
  /// link, beside the folders. Empty if they are temporary.
  Path lasting_link() const { return is_temporary_ ? Path() : root_ / kLink; }
  /// Points that link to one of the folders, and returns it.
  static Path link_to(const Path& folder);
  /// Makes the link that points to the folder lead to no weights.
  static void unlink(const Path& folder);

  void begin();
  /// The tensors lie in `memory`.
  void add(const std::vector<NamedTensor>& tensors, const std::shared_ptr<Memory>& memory);
  Path finish();
  /// Removes every folder but these, and the one that the link points to.
  void keep_only(const std::vector<Path>& folders) const;

 private:
  static constexpr std::string_view kPrefix = "weightsync-version-";
  static constexpr std::string_view kLink = "weightsync-model";

  static Path point_link(const Path& root, const Path& target);

  Path root_;
  bool is_temporary_;
  Path folder_;
  Json files_;  // of each name
  int count_ = 0;
  SnapshotReader reader_;
};

}  // namespace weightsync::trainer_side::stock
