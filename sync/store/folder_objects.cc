// Objects that are files in a folder, which may be on a network file system.
#include "sync/base/random_key.h"
#include "sync/checkpoint/disk.h"
#include "sync/store/objects.h"

namespace weightsync {
namespace {

class FolderObjects final : public ObjectStorage {
 public:
  explicit FolderObjects(const std::string& folder)
      : ObjectStorage(folder), root_(std::filesystem::absolute(folder)) {}

  void require_bucket() override {
    if (std::filesystem::exists(root_) && !std::filesystem::is_directory(root_))
      throw PermanentStoreError(cat(shown(), " is a file, and not a folder"));
  }

 protected:
  std::vector<std::string> list_names(const std::string& folder) override {
    std::vector<std::string> names;
    if (!std::filesystem::is_directory(root_ / folder)) return names;
    for (const Path& entry : entries_of(root_ / folder)) names.push_back(entry.filename());
    return names;
  }

  void read_object(const std::string& name, int64_t offset, int64_t most,
                   const Place& place) override {
    if (!std::filesystem::exists(root_ / name)) throw PermanentStoreError("it is missing");
    const File file(root_ / name, File::kRead);
    file.read(place(std::clamp<int64_t>(file.size() - offset, 0, most)), offset);
  }

  // Like an object, the file appears whole or not at all.
  void write_object(const std::string& name, int64_t size, const Fill& fill) override {
    const Path path = root_ / name;
    const Path draft = path.parent_path() / cat(".", random_key(), ".weightsync-draft");
    disk_.make_folders(path.parent_path());
    try {
      File file = disk_.open(draft, File::kCreate);
      int64_t offset = 0;
      for_each_window(size, fill, [&](std::span<const std::byte> bytes) {
        disk_.write(file, bytes, std::exchange(offset, offset + std::ssize(bytes)));
      });
      disk_.sync(file);
      disk_.rename(draft, path);
    } catch (const std::exception&) {
      std::error_code gone;
      std::filesystem::remove(draft, gone);
      throw;
    }
    disk_.sync_folder(path.parent_path());
  }

  void remove_tree(const std::string& name) override { disk_.remove_tree(root_ / name); }

 private:
  const Path root_;
  Disk disk_;
};

}  // namespace

std::shared_ptr<ObjectStorage> folder_objects(const std::string& folder) {
  return std::make_shared<FolderObjects>(folder);
}

}  // namespace weightsync
