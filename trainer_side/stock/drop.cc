#include "trainer_side/stock/drop.h"

#include "sync/checkpoint_folder.h"
#include "sync/safetensors.h"
#include "sync/socket.h"

namespace weightsync::trainer_side::stock {

namespace fs = std::filesystem;

Drop::~Drop() {
  std::error_code ignored;
  if (is_temporary_ && !root_.empty()) fs::remove_all(root_, ignored);
}

void Drop::begin() {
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

void Drop::add(const std::vector<Named>& tensors, const std::shared_ptr<Memory>& memory) {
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

Path Drop::finish() {
  const std::string index = dump_json({{"metadata", Json::object()}, {"weight_map", files_}});
  File(folder_ / kIndexFile, File::kCreate).write(std::as_bytes(std::span(index)), 0);
  return folder_;
}

void Drop::keep_only(const std::vector<Path>& folders) const {
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(root_, ignored)) {
    if (may_have_made(entry.path()) && std::ranges::count(folders, entry.path()) == 0)
      fs::remove_all(entry.path(), ignored);
  }
}

}  // namespace weightsync::trainer_side::stock
