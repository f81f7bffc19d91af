#include "trainer_side/checkpoint_writer.h"

#include <iomanip>

#include "sync/checkpoint_folder.h"
#include "sync/safetensors.h"
#include "trainer_side/attempt.h"

namespace weightsync::trainer_side {
namespace {

namespace fs = std::filesystem;

struct Shard {
  std::string name;
  std::string header;
  std::vector<StoredTensor> tensors;
};

// The version's tensors that are not kept, under the names that they are stored by.
struct Content {
  Content(const Captured& captured, const std::map<std::string, std::string>& adapter_names)
      : is_adapter(!adapter_names.empty()) {
    for (size_t i = 0; i < captured.manifest().size(); ++i) {
      if (captured.manifest()[i].is_kept) continue;
      for (std::string& name : tensors.emplace_back(captured.manifest()[i]).names) {
        if (const auto found = adapter_names.find(name); found != adapter_names.end())
          name = found->second;
      }
      digests.push_back(captured.digests()[i]);
      targets.push_back(i);
    }
  }

  bool is_adapter;
  Manifest tensors;
  std::vector<std::string> digests;
  std::vector<size_t> targets;  // in the version
};

std::vector<Shard> plan_shards(const Content& content, const std::set<std::string>& tied,
                               int64_t limit) {
  std::vector<Shard> shards(1);
  int64_t filled = 0;
  for (const TensorInfo& info : content.tensors) {
    std::vector<std::string> names = info.names;
    std::erase_if(names, [&](const std::string& name) { return tied.contains(name); });
    if (names.empty()) names = {info.name()};
    for (const std::string& name : names) {
      if (filled > 0 && filled + info.bytes() > limit && !content.is_adapter) {
        shards.emplace_back();
        filled = 0;
      }
      shards.back().tensors.push_back({{{name}, info.shape, info.dtype}});
      filled += info.bytes();
    }
  }
  for (size_t i = 0; i < shards.size(); ++i) {
    shards[i].name = shards.size() == 1 ? kSingleFile
                                        : cat("model-", std::setfill('0'), std::setw(5), i + 1,
                                              "-of-", std::setw(5), shards.size(), ".safetensors");
    if (content.is_adapter) shards[i].name = kAdapterFile;
    shards[i].header = lay_out_safetensors(shards[i].tensors);
  }
  return shards;
}

std::string index_text(const std::vector<Shard>& shards) {
  Json files;
  int64_t total = 0;
  for (const Shard& shard : shards) {
    for (const StoredTensor& stored : shard.tensors) {
      files[stored.info.name()] = shard.name;
      total += stored.info.bytes();
    }
  }
  return dump_json({{"metadata", {{"total_size", total}}}, {"weight_map", files}}, 2) + "\n";
}

void write_piece(File& file, const StoredTensor& stored, const Piece& piece,
                 const Snapshot& snapshot, SnapshotReader& reader) {
  const int64_t size = size_of(stored.info.dtype);
  for (int64_t number = 0; number < piece.lines; ++number) {
    const Piece line = piece.line(number, size);
    int64_t position = stored.offset + line.first * size;
    reader.read(snapshot, line.at, line.length * size, gpu::soon(),
                [&](std::span<const std::byte> bytes) {
                  file.write(bytes, std::exchange(position, position + std::ssize(bytes)));
                });
  }
}

// Collective, if the version has no snapshot.
void write_pieces(const Path& draft, const std::vector<Shard>& shards, const Content& content,
                  const Captured& captured, SnapshotReader& reader) {
  std::exception_ptr failure;
  std::vector<File> files;
  std::multimap<size_t, std::pair<size_t, const StoredTensor*>> homes;
  attempt(failure, [&] {
    const auto positions = positions_of(content.tensors);
    for (const Shard& shard : shards) {
      for (const StoredTensor& stored : shard.tensors)
        homes.insert({content.targets[positions.at(stored.info.name())], {files.size(), &stored}});
      files.emplace_back(draft / shard.name, File::kWrite);
    }
  });
  const auto write = [&](const Order& order, const std::shared_ptr<const Snapshot>& snapshot) {
    attempt(failure, [&] {
      const SnapshotReader::Reading reading(reader);
      const auto end = homes.lower_bound(order.end.target);
      for (auto at = homes.lower_bound(order.begin.target); at != end; ++at) {
        for (const Piece& piece : order.pieces[at->first - order.begin.target])
          write_piece(files[at->second.first], *at->second.second, piece, *snapshot, reader);
      }
    });
  };
  captured.snapshot ? write(*captured.order, captured.snapshot) : captured.in_rounds(write);
  if (failure) std::rethrow_exception(failure);
  for (File& file : files) file.sync();
}

void require_same_content(const Path& path, const Content& content) {
  try {
    const CheckpointFolder saved(path);
    if (version_digest(saved.tensors, digests_of(saved.tensors, saved.views)) !=
        version_digest(content.tensors, content.digests))
      throw Error("it holds other weights");
  } catch (const Error& error) {
    throw Error(cat(path.string(), " already exists, and ", error.what(),
                    ". Move it away, or save to another folder"));
  }
}

void complete(const Path& draft, const Path& path, const std::vector<Shard>& shards,
              const Content& content, const SaveRequest& request) {
  const Version& version = request.version;
  if (!content.is_adapter) write_new_file(draft / kIndexFile, index_text(shards));
  write_new_file(draft / kRecordFile,
                 Record{version.step, version.id(), content.tensors, content.digests}.text());
  std::set<Path> folders{draft};
  for (const auto& [name, bytes] : request.sidecars.files) {
    const Path file = draft / name;
    fs::create_directories(*folders.insert(file.parent_path()).first);
    write_new_file(file, bytes);
  }
  for (const Path& folder : folders) File(folder, File::kRead).sync();
  fs::rename(draft, path);
  File(path.parent_path(), File::kRead).sync();
}

// Paths are bytes, which JSON text cannot always carry.
Json as_bytes(const Path& path) {
  return std::vector<char>(path.native().begin(), path.native().end());
}

Path path_from(const Json& bytes) {
  const std::vector<char> text = bytes;
  return std::string(text.begin(), text.end());
}

}  // namespace

void require_sidecar_names(const std::map<std::string, std::string>& files) {
  for (const auto& [name, bytes] : files) {
    const Path path = name;
    const bool stays_inside =
        path.is_relative() && path.has_filename() && name.find('\0') == std::string::npos &&
        std::ranges::none_of(path, [](const Path& part) { return part == "." || part == ".."; });
    if (stays_inside && path != kIndexFile && path != kRecordFile &&
        path.extension() != ".safetensors")
      continue;
    throw Error(Error::kCheckpoint,
                cat("a file named '", name, "' cannot be saved beside the weights"));
  }
}

Path write_checkpoint(Group& group, const Captured& captured, const SaveRequest& request,
                      SnapshotReader& reader) {
  const bool leads = group.rank() == 0;
  const std::string name = cat("step-", request.version.step);
  const Json begun = group.ask([&]() -> Json {
    if (!leads) return nullptr;
    const bool exists = fs::exists(request.folder / name);
    if (exists)
      require_same_content(request.folder / name, {captured, request.sidecars.adapter_names});
    return {{"folder", as_bytes(request.folder)},
            {"exists", exists},
            {"tied", request.sidecars.tied},
            {"adapter_names", request.sidecars.adapter_names}};
  });
  const Path folder = path_from(begun["folder"]);
  if (begun["exists"]) return folder / name;

  const Version& version = request.version;
  const Path draft =
      folder / cat(".", name, ".", version.incarnation, "-", version.sequence, ".tmp");
  const Content content(captured, begun["adapter_names"]);
  std::vector<Shard> shards;
  try {
    group.agree([&] {
      shards = plan_shards(content, begun["tied"], request.shard_bytes);
      if (!leads) return;
      fs::create_directories(draft);
      for (const Shard& shard : shards)
        File(draft / shard.name, File::kCreate).write(std::as_bytes(std::span(shard.header)), 0);
    });
    group.agree([&] { write_pieces(draft, shards, content, captured, reader); });
    group.agree([&] {
      if (leads) complete(draft, folder / name, shards, content, request);
    });
  } catch (...) {
    std::error_code ignored;
    if (leads) fs::remove_all(draft, ignored);
    throw;
  }
  return folder / name;
}

}  // namespace weightsync::trainer_side
