#include "trainer_side/checkpoint/hf_export.h"

#include <iomanip>

#include "sync/checkpoint/integrity.h"
#include "trainer_side/collective/deferred_error.h"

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

HfExport::HfExport(const Captured& captured, const Sidecars& sidecars, int64_t shard_bytes)
    : captured_(captured),
      kind_(sidecars.adapter_names.empty() ? "model" : "adapter"),
      stem_(sidecars.stem),
      carried_(sidecars.carried) {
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
  std::ranges::copy(carried_.tensors, std::back_inserter(tensors_));
  std::ranges::copy(carried_.digests, std::back_inserter(digests_));
  plan_shards(sidecars, kind_ == "model" ? shard_bytes : INT64_MAX);
}

void HfExport::plan_shards(const Sidecars& sidecars, int64_t limit) {
  shards_.resize(1);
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
        shards_.emplace_back();
        filled = 0;
      }
      WeightFile& shard = is_extra ? extra : shards_.back();
      shard.tensors.push_back({{{name}, info.shape, info.dtype}});
      shard.places.push_back(i);
      filled += is_extra ? 0 : info.bytes();
    }
  }
  for (size_t i = 0; i < shards_.size(); ++i) shards_[i].name = name_of_shard(i);
  if (!extra.tensors.empty()) shards_.push_back(std::move(extra));
  for (WeightFile& shard : shards_) shard.header = lay_out_safetensors(shard.tensors, true);
}

std::string HfExport::name_of_shard(size_t index) const {
  if (kind_ != "model") return kind_ == "adapter" ? kAdapterFile : kTrainableFile;
  if (shards_.size() == 1) return stem_ + kSingleSuffix;
  return cat(stem_, "-", std::setfill('0'), std::setw(5), index + 1, "-of-", std::setw(5),
             shards_.size(), kSingleSuffix);
}

void HfExport::describe_in(CheckpointMetadata& record) const {
  record.exported = kind_;
  record.tensors = tensors_;
  record.digests = digests_;
  for (const WeightFile& shard : shards_) {
    Manifest tensors;
    std::vector<std::string> digests;
    for (size_t i = 0; i < shard.tensors.size(); ++i) {
      tensors.push_back(shard.tensors[i].info);
      digests.push_back(digests_[shard.places[i]]);
    }
    record.files[shard.name] = checksum_of(shard.header, tensors, digests);
  }
}

std::map<std::string, std::string> HfExport::index() const {
  if (kind_ != "model") return {};
  Json files;
  int64_t total = 0;
  for (const WeightFile& shard : shards_) {
    if (shard.name == kExtraFile) continue;
    for (const StoredTensor& stored : shard.tensors) {
      files[stored.info.name()] = shard.name;
      total += stored.info.bytes();
    }
  }
  const Json index{{"metadata", {{"total_size", total}}}, {"weight_map", files}};
  return {{stem_ + kIndexSuffix, dump_json(index, 2) + "\n"}};
}

void HfExport::create_files(Disk& disk, const Path& draft) const {
  for (const WeightFile& shard : shards_) disk.write_new_file(draft / shard.name, shard.header);
}

void HfExport::write_carried(ShardWriter& shard_writer) const {
  if (carried_.views.empty()) return;
  for (const WeightFile& shard : shards_) {
    for (size_t i = 0; i < shard.tensors.size(); ++i) {
      if (shard.places[i] < targets_.size()) continue;
      const auto& [info, offset] = shard.tensors[i];
      const std::byte* data = carried_.views[shard.places[i] - targets_.size()].data;
      shard_writer.write(shard.name, ShardWriter::kCommon,
                         {data, static_cast<size_t>(info.bytes())}, offset);
    }
  }
}

void HfExport::write_pieces(ShardWriter& shard_writer, SnapshotReader& reader) const {
  std::multimap<size_t, std::pair<const WeightFile*, const StoredTensor*>> homes;
  for (const WeightFile& shard : shards_) {
    for (size_t i = 0; i < shard.tensors.size(); ++i) {
      if (shard.places[i] < targets_.size())
        homes.insert({targets_[shard.places[i]], {&shard, &shard.tensors[i]}});
    }
  }
  const auto write_piece = [&](const WeightFile& shard, const StoredTensor& stored,
                               const OutputRange& piece, const Snapshot& snapshot) {
    const int64_t size = size_of(stored.info.dtype);
    for (int64_t number = 0; number < piece.lines; ++number) {
      const OutputRange line = piece.line(number, size);
      int64_t position = stored.offset + line.first * size;
      reader.read(snapshot, line.at, line.length * size, gpu::soon(),
                  [&](std::span<const std::byte> bytes) {
                    shard_writer.write(shard.name, ShardWriter::kCommon, bytes,
                                       std::exchange(position, position + std::ssize(bytes)));
                  });
    }
  };
  std::exception_ptr failure;
  const auto write = [&](const CapturePlan& order,
                         const std::shared_ptr<const Snapshot>& snapshot) {
    attempt(failure, [&] {
      const SnapshotReader::Reading reading(reader);
      const auto end = homes.lower_bound(order.end.target);
      for (auto at = homes.lower_bound(order.begin.target); at != end; ++at) {
        for (const OutputRange& piece : order.pieces[at->first - order.begin.target])
          write_piece(*at->second.first, *at->second.second, piece, *snapshot);
      }
    });
    std::exception_ptr lost;
    attempt(lost, [&] { shard_writer.relay(); });
    if (!failure) failure = lost;
  };
  captured_.snapshot ? write(*captured_.order, captured_.snapshot) : captured_.in_rounds(write);
  if (failure) std::rethrow_exception(failure);
  write_carried(shard_writer);
}

}  // namespace weightsync::trainer_side
