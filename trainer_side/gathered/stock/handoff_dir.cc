#include "trainer_side/gathered/stock/handoff_dir.h"

#include "sync/checkpoint/reader.h"
#include "sync/checkpoint/safetensors.h"
#include "sync/net/socket.h"

namespace weightsync::trainer_side::stock {

namespace fs = std::filesystem;

HandoffDir::~HandoffDir() {
  std::error_code ignored;
  if (is_temporary_ && !root_.empty()) fs::remove_all(root_, ignored);
}

void HandoffDir::begin() {
  if (root_.empty()) {
    root_ = fs::temp_directory_path() / cat("weightsync-", random_key());
    fs::create_directories(root_);
    fs::permissions(root_, fs::perms::owner_all);
  }
  folder_ = root_ / cat(kPrefix, random_key());
  fs::create_directories(folder_);
  files_ = Json::object();
  count_ = 0;
}

void HandoffDir::add(const std::vector<NamedTensor>& tensors,
                     const std::shared_ptr<Memory>& memory) {
  std::vector<StoredTensor> stored;
  std::map<std::string, int64_t> places;
  for (const auto& [info, data] : tensors) {
    stored.push_back({info});
    places[info.name()] = data - memory->data();
  }
  const std::string name = cat("model-", ++count_, ".safetensors");
  const std::string header = lay_out_safetensors(stored);
  File file(folder_ / name, File::kCreate);
  file.write(std::as_bytes(std::span(header)), 0);
  const Snapshot bucket{.memory = memory};
  const SnapshotReader::Reading reading(reader_);
  for (StoredTensor& each : stored) {
    files_[each.info.name()] = name;
    reader_.read(bucket, places[each.info.name()], each.info.bytes(), gpu::soon(),
                 [&](std::span<const std::byte> bytes) {
                   file.write(bytes, std::exchange(each.offset, each.offset + std::ssize(bytes)));
                 });
  }
}

Path HandoffDir::finish() {
  const std::string index = dump_json({{"metadata", Json::object()}, {"weight_map", files_}});
  File(folder_ / kIndexFile, File::kCreate).write(std::as_bytes(std::span(index)), 0);
  return folder_;
}

Path HandoffDir::point_link(const Path& root, const Path& target) {
  const Path made = root / cat(kPrefix, random_key());
  std::error_code failure;
  fs::create_directory_symlink(target, made, failure);
  if (!failure) fs::rename(made, root / kLink, failure);
  if (!failure) return root / kLink;
  throw Error(cat("SGLang loads each version through a symbolic link, which cannot be made in ",
                  root.string(), " (", failure.message(),
                  "). Give as checkpoints= a folder that can hold links"));
}

Path HandoffDir::link_to(const Path& folder) {
  return point_link(folder.parent_path(), folder.filename());
}

// The link must stay, because SGLang looks for a path that does not exist on the Hugging Face Hub.
void HandoffDir::unlink(const Path& folder) {
  point_link(folder.parent_path(), ".");
}

void HandoffDir::keep_only(const std::vector<Path>& folders) const {
  std::error_code ignored;
  const Path linked = root_ / fs::read_symlink(root_ / kLink, ignored);
  for (const auto& entry : fs::directory_iterator(root_, ignored)) {
    const Path& path = entry.path();
    if (path.filename().string().starts_with(kPrefix) && path != linked &&
        std::ranges::count(folders, path) == 0) {
      fs::remove_all(path, ignored);
    }
  }
}

}  // namespace weightsync::trainer_side::stock
