#include "trainer_side/checkpoint/hf_export.h"

#include <iomanip>

#include "sync/checkpoint/integrity.h"
#include "sync/collective/deferred_error.h"

namespace weightsync::trainer_side {

void require_sidecar_names(const std::map<std::string, std::string>& files) {
  for (const auto& [name, bytes] : files) {
    const Path path = name;
    if (stays_inside(name) && !name.ends_with(kIndexSuffix) && path != kMetadataFile &&
        !name.starts_with(kResumeFolder) && path.extension() != ".safetensors")
      continue;
    throw Error(Error::kCheckpoint,
                cat("a file named '", name, "' cannot be saved beside the weights"));
  }
}

Json adapter_for_loader(const Sidecars& sidecars) {
  const auto config = sidecars.files.find("adapter_config.json");
  if (config == sidecars.files.end()) return nullptr;
  return {{"config", config->second}, {"names", sidecars.adapter_names}};
}

HfExport HfExport::on_all_ranks(Group& group, const HeldVersion& captured, const Sidecars& sidecars,
                                int64_t shard_bytes) {
  const Json shared = group.broadcast_result([&]() -> Json {
    if (group.rank() != 0) return nullptr;
    const CopiedTensors& copied = sidecars.copied;
    return {{"tied", sidecars.tied},
            {"adapter_names", sidecars.adapter_names},
            {"is_trainable_only", sidecars.is_trainable_only},
            {"stem", sidecars.stem},
            {"extra", sidecars.extra},
            {"carried", copied.tensors},
            {"carried_digests", digests_of(copied.tensors, copied.views)},
            {"shard_bytes", shard_bytes}};
  });
  std::optional<HfExport> exported;
  group.run_on_all([&] {
    const Sidecars agreed{.tied = shared["tied"],
                          .adapter_names = shared["adapter_names"],
                          .is_trainable_only = shared["is_trainable_only"],
                          .stem = shared["stem"],
                          .extra = shared["extra"],
                          .copied = {.tensors = shared["carried"].get<Manifest>(),
                                     .views = sidecars.copied.views,
                                     .digests = shared["carried_digests"]}};
    exported.emplace(captured, agreed, shared["shard_bytes"]);
  });
  return std::move(*exported);
}

HfExport::HfExport(const HeldVersion& captured, const Sidecars& sidecars, int64_t shard_bytes)
    : captured_(captured),
      kind_(sidecars.adapter_names.empty() ? "model" : "adapter"),
      stem_(sidecars.stem),
      copied_(sidecars.copied) {
  if (sidecars.is_trainable_only) kind_ = "trainable";
  for (size_t i = 0; i < captured.manifest().size(); ++i) {
    if (captured.manifest()[i].is_kept) continue;
    for (std::string& name : tensors_.emplace_back(captured.manifest()[i]).names) {
      const auto found = sidecars.adapter_names.find(name);
      if (found != sidecars.adapter_names.end()) name = found->second;
    }
    digests_.push_back(captured.digests()[i]);
    targets_.push_back(i);
  }
  std::ranges::copy(copied_.tensors, std::back_inserter(tensors_));
  std::ranges::copy(copied_.digests, std::back_inserter(digests_));
  plan_files(sidecars, kind_ == "model" ? shard_bytes : INT64_MAX);
}

void HfExport::plan_files(const Sidecars& sidecars, int64_t limit) {
  files_.resize(1);
  WeightFile extra{kExtraFile};
  int64_t filled = 0;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const TensorInfo& info = tensors_[i];
    std::vector<std::string> names = info.names;
    std::erase_if(names, [&](const std::string& name) { return sidecars.tied.contains(name); });
    if (names.empty()) names = {info.name()};
    for (const std::string& name : names) {
      const bool is_extra = sidecars.extra.contains(name);
      if (!is_extra && filled > 0 && filled + info.bytes() > limit) {
        files_.emplace_back();
        filled = 0;
      }
      WeightFile& file = is_extra ? extra : files_.back();
      file.tensors.push_back({{{name}, info.shape, info.dtype}});
      file.indices.push_back(i);
      filled += is_extra ? 0 : info.bytes();
    }
  }
  for (size_t i = 0; i < files_.size(); ++i) files_[i].name = name_of_file(i);
  if (!extra.tensors.empty()) files_.push_back(std::move(extra));
  for (WeightFile& file : files_) file.header = lay_out_safetensors(file.tensors, true);
}

std::string HfExport::name_of_file(size_t index) const {
  if (kind_ != "model") return kind_ == "adapter" ? kAdapterFile : kTrainableFile;
  if (files_.size() == 1) return stem_ + kSingleSuffix;
  return cat(stem_, "-", std::setfill('0'), std::setw(5), index + 1, "-of-", std::setw(5),
             files_.size(), kSingleSuffix);
}

void HfExport::describe_in(CheckpointMetadata& metadata) const {
  metadata.exported = kind_;
  metadata.tensors = tensors_;
  metadata.digests = digests_;
  for (const WeightFile& file : files_) {
    Manifest tensors;
    Digests digests;
    for (size_t i = 0; i < file.tensors.size(); ++i) {
      tensors.push_back(file.tensors[i].info);
      digests.push_back(digests_[file.indices[i]]);
    }
    metadata.files[file.name] = checksum_of(file.header, tensors, digests);
  }
}

std::map<std::string, std::string> HfExport::index() const {
  if (kind_ != "model") return {};
  Json files;
  int64_t total = 0;
  for (const WeightFile& file : files_) {
    if (file.name == kExtraFile) continue;
    for (const StoredTensor& stored : file.tensors) {
      files[stored.info.name()] = file.name;
      total += stored.info.bytes();
    }
  }
  const Json index{{"metadata", {{"total_size", total}}}, {"weight_map", files}};
  return {{stem_ + kIndexSuffix, dump_json(index, 2) + "\n"}};
}

void HfExport::create_files(Disk& disk, const Path& draft) const {
  for (const WeightFile& file : files_) disk.write_new_file(draft / file.name, file.header);
}

void HfExport::write_copied(ShardWriter& shard_writer) const {
  if (copied_.views.empty()) return;
  for (const WeightFile& file : files_) {
    for (size_t i = 0; i < file.tensors.size(); ++i) {
      if (file.indices[i] < targets_.size()) continue;
      const auto& [info, offset] = file.tensors[i];
      const std::byte* data = copied_data(file.indices[i]);
      shard_writer.write(file.name, ShardWriter::kCommon, {data, static_cast<size_t>(info.bytes())},
                         offset);
    }
  }
}

void HfExport::write_pieces(ShardWriter& shard_writer, SnapshotReader& reader) const {
  std::multimap<size_t, std::pair<const WeightFile*, const StoredTensor*>> destinations;
  for (const WeightFile& file : files_) {
    for (size_t i = 0; i < file.tensors.size(); ++i) {
      if (file.indices[i] < targets_.size())
        destinations.insert({targets_[file.indices[i]], {&file, &file.tensors[i]}});
    }
  }
  const auto write_range = [&](const WeightFile& file, const StoredTensor& stored,
                               const OutputRange& range, const Snapshot& snapshot) {
    const int64_t size = size_of(stored.info.dtype);
    for (int64_t number = 0; number < range.lines; ++number) {
      const OutputRange line = range.line(number, size);
      int64_t position = stored.offset + line.first * size;
      reader.read(snapshot, line.at, line.length * size, gpu::soon(),
                  [&](std::span<const std::byte> bytes) {
                    shard_writer.write(file.name, ShardWriter::kCommon, bytes,
                                       std::exchange(position, position + std::ssize(bytes)));
                  });
    }
  };
  std::exception_ptr failure;
  const auto write = [&](size_t first, const OutputRanges& outputs,
                         const std::shared_ptr<const Snapshot>& snapshot) {
    attempt(failure, [&] {
      const SnapshotReader::Reading reading(reader);
      const auto end = destinations.lower_bound(first + outputs.size());
      for (auto at = destinations.lower_bound(first); at != end; ++at) {
        for (const OutputRange& range : outputs[at->first - first]) {
          if (!range.is_copy())
            write_range(*at->second.first, *at->second.second, range, *snapshot);
        }
      }
    });
    std::exception_ptr lost;
    attempt(lost, [&] { shard_writer.relay(); });
    if (!failure) failure = lost;
  };
  captured_.snapshot ? write(0, *captured_.outputs, captured_.snapshot)
                     : captured_.for_each_bucket(write);
  if (failure) std::rethrow_exception(failure);
  write_copied(shard_writer);
}

}  // namespace weightsync::trainer_side
