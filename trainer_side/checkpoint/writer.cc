#include "trainer_side/checkpoint/writer.h"

#include "sync/checkpoint/integrity.h"
#include "sync/checkpoint/reader.h"
#include "trainer_side/collective/deferred_error.h"

namespace weightsync::trainer_side {
namespace {

// Paths are bytes, which JSON text cannot always carry.
Json as_bytes(const Path& path) {
  return std::vector<char>(path.native().begin(), path.native().end());
}

Path path_from(const Json& bytes) {
  const std::vector<char> text = bytes;
  return std::string(text.begin(), text.end());
}

// Collective.
std::optional<HfExport> export_of(SocketGroup& socket_group, const Captured* captured,
                                  const SaveRequest& request) {
  if (captured == nullptr) return std::nullopt;
  const Json told = socket_group.ask([&]() -> Json {
    if (socket_group.rank() != 0) return nullptr;
    const Sidecars& sidecars = request.sidecars;
    const CopiedTensors& carried = sidecars.carried;
    return {{"tied", sidecars.tied},
            {"adapter_names", sidecars.adapter_names},
            {"is_trainable_only", sidecars.is_trainable_only},
            {"stem", sidecars.stem},
            {"extra", sidecars.extra},
            {"carried", carried.tensors},
            {"carried_digests", digests_of(carried.tensors, carried.views)},
            {"shard_bytes", request.shard_bytes}};
  });
  std::optional<HfExport> exported;
  socket_group.agree([&] {
    const Sidecars sidecars{.tied = told["tied"],
                            .adapter_names = told["adapter_names"],
                            .is_trainable_only = told["is_trainable_only"],
                            .stem = told["stem"],
                            .extra = told["extra"],
                            .carried = {.tensors = told["carried"].get<Manifest>(),
                                        .views = request.sidecars.carried.views,
                                        .digests = told["carried_digests"]}};
    exported.emplace(*captured, sidecars, told["shard_bytes"]);
  });
  return exported;
}

// Collective. It lacks the sidecars.
CheckpointMetadata record_for(SocketGroup& socket_group, const std::optional<HfExport>& exported,
                              const SaveRequest& request) {
  CheckpointMetadata record{
      .step = request.version.step,
      .version_id = request.version.id(),
      .epoch = request.label.epoch,
      .metrics = request.label.metrics,
      .name = request.label.name.empty() ? cat("step-", request.version.step) : request.label.name,
      .is_named = request.label.is_named,
      .is_past_step = request.label.is_past_step,
      .exported = "none"};
  if (exported && socket_group.rank() == 0) exported->describe_in(record);
  for (const Json& file_checksums :
       socket_group.poll([&] { return Json(request.state.file_checksums()); }))
    record.files.merge(file_checksums.get<FileChecksums>());
  return record;
}

void add_files(Disk& disk, const Path& draft, const std::map<std::string, std::string>& files,
               CheckpointMetadata& record) {
  for (const auto& [name, bytes] : files) {
    disk.make_folders((draft / name).parent_path());
    disk.write_new_file(draft / name, bytes);
    record.files[name] = checksum_of(bytes);
  }
}

void add_sidecars(Disk& disk, const Path& draft, const std::optional<HfExport>& exported,
                  const SaveRequest& request, CheckpointMetadata& record) {
  if (exported) add_files(disk, draft, exported->index(), record);
  add_files(disk, draft, request.sidecars.files, record);
  const auto& checksums = request.run->policy().checksums;
  if (!checksums) return;
  std::vector<std::string> names;
  names.reserve(record.files.size());
  for (const auto& [name, checksum] : record.files) names.push_back(name);
  add_files(disk, draft, checksums(draft, names), record);
}

// Collective.
void fill(SocketGroup& socket_group, Disk& disk, const Path& draft,
          const std::optional<HfExport>& exported, const ResumeFiles& state,
          SnapshotReader& reader) {
  ShardWriter shard_writer(socket_group, disk, draft);
  std::exception_ptr failure;
  if (exported) attempt(failure, [&] { exported->write_pieces(shard_writer, reader); });
  attempt(failure, [&] { state.write(shard_writer); });
  shard_writer.finish();
  socket_group.agree([&] {
    if (failure) std::rethrow_exception(failure);
  });
}

}  // namespace

Path write_checkpoint(SocketGroup& socket_group, Disk& disk, const Captured* captured,
                      const SaveRequest& request, SnapshotReader& reader) {
  const bool leads = socket_group.rank() == 0;
  const std::optional<HfExport> exported = export_of(socket_group, captured, request);
  CheckpointMetadata record = record_for(socket_group, exported, request);
  std::optional<Path> draft;
  try {
    const Json begun = socket_group.ask([&]() -> Json {
      if (!leads) return nullptr;
      draft = request.run->begin(request.start, record);
      if (!draft) return nullptr;
      if (exported) exported->create_files(disk, *draft);
      if (record.has_state()) disk.make_folder(*draft / kResumeFolder);
      return as_bytes(*draft);
    });
    if (!begun.is_null())
      fill(socket_group, disk, path_from(begun), exported, request.state, reader);
    return path_from(socket_group.ask([&]() -> Json {
      if (!leads) return nullptr;
      if (draft) {
        add_sidecars(disk, *draft, exported, request, record);
        request.run->complete(*draft, record);
      }
      return as_bytes(request.run->tidy(record.name));
    }));
  } catch (...) {
    std::exception_ptr left_for_the_next_save;
    if (draft) attempt(left_for_the_next_save, [&] { disk.remove_tree(*draft); });
    throw;
  }
}

}  // namespace weightsync::trainer_side
