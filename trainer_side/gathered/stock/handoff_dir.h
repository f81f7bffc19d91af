// Writes versions to folders, for stock engines that reload their weights from disk.
#pragma once

#include "sync/base/file.h"
#include "sync/base/json.h"
#include "sync/transport/snapshot_reader.h"
#include "trainer_side/gathered/stock/named_tensor.h"

namespace weightsync::trainer_side::stock {

/// A directory with one folder of safetensors files for each version. A folder holds only weights.
/// It is written by `begin`, an `add` for each bucket, and `finish`.
class HandoffDir {
 public:
  /// If `root` is empty, a temporary directory is used, which the destructor removes.
  explicit HandoffDir(Path root) : root_(std::move(root)), is_temporary_(root_.empty()) {}
  ~HandoffDir();
  HandoffDir(const HandoffDir&) = delete;
  HandoffDir& operator=(const HandoffDir&) = delete;

  static bool may_have_made(const Path& folder) {
    return folder.filename().string().starts_with(kPrefix) || folder.filename() == kLink;
  }
  bool is_temporary() const { return is_temporary_; }

  /// Returns the path of the symbolic link through which SGLang loads every version, or an empty
  /// path if the directory is temporary. SGLang renames its model after the path that it loads, so
  /// the path must stay the same.
  Path lasting_link() const { return is_temporary_ ? Path() : root_ / kLink; }
  /// Points the link to `folder`, and returns the link's path.
  static Path link_to(const Path& folder);
  /// Points the link beside `folder` to a directory with no weights.
  static void unlink(const Path& folder);

  void begin();
  /// Writes one safetensors file. The tensors must lie in `memory`.
  void add(const std::vector<NamedTensor>& tensors, const std::shared_ptr<Memory>& memory);
  Path finish();
  /// Removes every version's folder, except `folders` and the link's target.
  void keep_only(const std::vector<Path>& folders) const;

 private:
  static constexpr std::string_view kPrefix = "weightsync-version-";
  static constexpr std::string_view kLink = "weightsync-model";

  static Path point_link(const Path& root, const Path& target);

  Path root_;
  bool is_temporary_;
  Path folder_;
  Json files_;  // the file of each tensor, by name
  int count_ = 0;
  SnapshotReader reader_;
};

}  // namespace weightsync::trainer_side::stock
