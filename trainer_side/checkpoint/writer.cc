#include "trainer_side/checkpoint/writer.h"

#include "sync/checkpoint/integrity.h"
#include "sync/checkpoint/reader.h"
#include "sync/collective/deferred_error.h"

namespace weightsync::trainer_side {
namespace {

// Paths are bytes, which JSON text cannot always carry.
Json as_bytes(const Path& path) {
  return std::vector<uint8_t>(path.native().begin(), path.native().end());
}

Path path_from(const Json& bytes) {
  const std::vector<uint8_t> text = bytes;
  return std::string(text.begin(), text.end());
}

// Collective. Returns the checkpoint's metadata, still without the checksums of the sidecars.
CheckpointMetadata metadata_for(SocketGroup& socket_group, const std::optional<HfExport>& exported,
                                const SaveRequest& request) {
  CheckpointMetadata metadata{
      .step = request.version.step,
      .version_id = request.version.id(),
      .epoch = request.label.epoch,
      .metrics = request.label.metrics,
      .name = request.label.name.empty() ? cat("step-", request.version.step) : request.label.name,
      .is_named = request.label.is_named,
      .is_past_step = request.label.is_past_step,
      .exported = "none"};
  if (exported && socket_group.rank() == 0) exported->describe_in(metadata);
  for (const Json& file_checksums :
       socket_group.all_gather_json([&] { return Json(request.state.file_checksums()); }))
    metadata.files.merge(file_checksums.get<FileChecksums>());
  return metadata;
}

void add_files(Disk& disk, const Path& draft, const std::map<std::string, std::string>& files,
               CheckpointMetadata& metadata) {
  for (const auto& [name, bytes] : files) {
    disk.make_folders((draft / name).parent_path());
    disk.write_new_file(draft / name, bytes);
    metadata.files[name] = checksum_of(bytes);
  }
}

// Runs the user's function on the draft, and then records the files as it has left them. A file of
// weights or of resume state is hashed only if the function has touched it.
void run_on_export(Disk& disk, const Path& draft, const std::function<void(const Path&)>& on_export,
                   const std::map<std::string, std::string>& index, CheckpointMetadata& metadata) {
  namespace fs = std::filesystem;
  std::erase_if(metadata.files, [&](const auto& file) {
    const auto& [name, checksum] = file;
    return checksum.tensors.empty() && !name.starts_with(kResumeFolder) && !index.contains(name);
  });
  std::map<std::string, fs::file_time_type> times;
  for (const auto& [name, checksum] : metadata.files)
    times[name] = fs::last_write_time(draft / name);
  on_export(draft);
  for (const auto& [name, checksum] : metadata.files) {
    std::error_code missing;
    const bool is_touched = fs::last_write_time(draft / name, missing) != times[name];
    if (const std::string change = change_in(draft / name, checksum, is_touched); !change.empty()) {
      throw Error(Error::kCheckpoint, cat("on_export must leave the weights and the resume state ",
                                          "as they are, but ", name, " ", change));
    }
  }
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(draft)) {
    const std::string name = entry.path().lexically_relative(draft);
    const fs::file_type type = entry.symlink_status().type();
    if (times.contains(name) || type == fs::file_type::directory) continue;
    if (type != fs::file_type::regular || name == kMetadataFile ||
        name.starts_with(kResumeFolder)) {
      throw Error(Error::kCheckpoint,
                  cat("on_export has made ", name, ". It may add only plain files, outside of ",
                      kResumeFolder, " and not named ", kMetadataFile));
    }
    File file = disk.open(entry.path(), File::kRead);
    disk.sync(file);
    metadata.files[name] = checksum_of(file);
  }
}

void add_sidecars(Disk& disk, const Path& draft, const std::optional<HfExport>& exported,
                  const SaveRequest& request, CheckpointMetadata& metadata) {
  const auto index = exported ? exported->index() : std::map<std::string, std::string>();
  add_files(disk, draft, index, metadata);
  add_files(disk, draft, request.sidecars.files, metadata);
  if (const auto& on_export = request.run->policy().on_export; on_export && exported)
    run_on_export(disk, draft, on_export, index, metadata);
  const auto& checksums = request.run->policy().checksums;
  if (!checksums) return;
  std::vector<std::string> names;
  names.reserve(metadata.files.size());
  for (const auto& [name, checksum] : metadata.files) names.push_back(name);
  add_files(disk, draft, checksums(draft, names), metadata);
}

// Collective. Writes the weights and the resume state into the draft.
void write_draft(SocketGroup& socket_group, Disk& disk, const Path& draft,
                 const std::optional<HfExport>& exported, const ResumeFiles& state,
                 SnapshotReader& reader) {
  ShardWriter shard_writer(socket_group, disk, draft);
  std::exception_ptr failure;
  if (exported) attempt(failure, [&] { exported->write_pieces(shard_writer, reader); });
  attempt(failure, [&] { state.write(shard_writer); });
  shard_writer.finish();
  socket_group.run_on_all([&] {
    if (failure) std::rethrow_exception(failure);
  });
}

}  // namespace

// The steps:
//   1. All ranks plan the weight files, and compute the checksums for the metadata.
//   2. Rank 0 makes a draft (a hidden folder), unless the same checkpoint exists already.
//   3. All ranks write their weights and resume state into the draft.
//   4. Rank 0 adds the sidecars and the metadata, renames the draft, and prunes old checkpoints.
Path write_checkpoint(SocketGroup& socket_group, Disk& disk, const HeldVersion* captured,
                      const SaveRequest& request, SnapshotReader& reader) {
  const bool is_rank_zero = socket_group.rank() == 0;
  std::optional<HfExport> exported;
  if (captured != nullptr) {
    exported.emplace(
        HfExport::on_all_ranks(socket_group, *captured, request.sidecars, request.shard_bytes));
  }
  CheckpointMetadata metadata = metadata_for(socket_group, exported, request);
  std::optional<Path> draft;
  try {
    const Json begun = socket_group.broadcast_result([&]() -> Json {
      if (!is_rank_zero) return nullptr;
      draft = request.run->begin(request.start, metadata);
      if (!draft) return nullptr;
      if (exported) exported->create_files(disk, *draft);
      if (metadata.has_state()) disk.make_folder(*draft / kResumeFolder);
      return as_bytes(*draft);
    });
    if (!begun.is_null())
      write_draft(socket_group, disk, path_from(begun), exported, request.state, reader);
    return path_from(socket_group.broadcast_result([&]() -> Json {
      if (!is_rank_zero) return nullptr;
      if (draft) {
        add_sidecars(disk, *draft, exported, request, metadata);
        request.run->complete(*draft, metadata);
      }
      return as_bytes(request.run->tidy(metadata.name));
    }));
  } catch (...) {
    std::exception_ptr left_for_the_next_save;
    if (draft) attempt(left_for_the_next_save, [&] { disk.remove_tree(*draft); });
    throw;
  }
}

}  // namespace weightsync::trainer_side
