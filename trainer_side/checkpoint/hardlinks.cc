#include "trainer_side/checkpoint/hardlinks.h"

#include <sys/stat.h>

#include "sync/checkpoint/integrity.h"

namespace weightsync::trainer_side {

std::vector<std::pair<Path, HardlinkIndex::FileIdentity>> HardlinkIndex::candidates(
    const FileChecksum& checksum) {
  std::vector<std::pair<Path, FileIdentity>> found;
  const std::lock_guard lock(mutex_);
  for (auto& [place, listed] : places_) {
    listed =
        is_a_checkpoint(place) ? std::vector{read_entry(place)} : list_checkpoints(place, listed);
    for (const FolderEntry& each : listed) {
      for (const auto& [name, theirs] : each.metadata ? each.metadata->files : FileChecksums()) {
        struct stat status{};
        if (theirs != checksum || stat((each.path / name).c_str(), &status) != 0) continue;
        const FileIdentity identity{static_cast<int64_t>(status.st_dev),
                                    static_cast<int64_t>(status.st_ino), status.st_size,
                                    status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
        const auto known = is_intact_.find(identity);
        if (known == is_intact_.end() || known->second)
          found.emplace_back(each.path / name, identity);
      }
    }
  }
  return found;
}

bool HardlinkIndex::may_have(const FileChecksum& checksum) {
  return !candidates(checksum).empty();
}

std::optional<Path> HardlinkIndex::find(const FileChecksum& checksum) {
  for (const auto& [path, identity] : candidates(checksum)) {
    std::unique_lock lock(mutex_);
    if (!is_intact_.contains(identity)) {
      lock.unlock();
      const bool is_intact = change_in(path, checksum).empty();
      lock.lock();
      is_intact_[identity] = is_intact;
    }
    if (is_intact_[identity]) return path;
  }
  return std::nullopt;
}

}  // namespace weightsync::trainer_side
