#include "sync/checkpoint/reader.h"

#include <map>
#include <set>

#include "sync/checkpoint/listing.h"
#include "sync/checkpoint/safetensors.h"

namespace weightsync {
namespace {

namespace fs = std::filesystem;

// Runs `read` on a JSON file, and prefixes any error about its content with the file's name.
template <typename Read>
auto read_json(const Path& path, const Read& read) {
  const Json json = parse_json(read_text(path, kLargestHeader), path.string());
  try {
    return read(json);
  } catch (const std::exception& error) {
    throw restated(error, path.string() + ": ");
  }
}

// Each weight file, with the tensors that an index places in it.
using Listing = std::map<std::string, std::set<std::string>>;

Listing listing_from(const Json& index) {
  if (!index.contains("weight_map") || !index["weight_map"].is_object())
    throw Error("it has no weight_map");
  Listing listing;
  for (const auto& [name, entry] : index["weight_map"].items()) {
    const Path file = entry.get<std::string>();
    if (file.is_absolute() || std::ranges::find(file, "..") != file.end())
      throw Error(cat(file.string(), " lies outside the folder"));
    listing[file.string()].insert(name);
  }
  return listing;
}

Listing list_weights(const Path& folder) {
  if (!fs::is_directory(folder)) throw Error(cat(folder.string(), " is not a folder"));
  for (const char* stem : {kModelStem, kDiffusersStem}) {
    // As in from_pretrained, a single file takes precedence over an index.
    const std::string single = cat(stem, kSingleSuffix);
    if (fs::exists(folder / single)) return {{single, {}}};
    const Path index = folder / cat(stem, kIndexSuffix);
    if (fs::exists(index)) return read_json(index, listing_from);
  }
  for (const char* file : {kAdapterFile, kTrainableFile}) {
    if (fs::exists(folder / file) && fs::exists(folder / kMetadataFile)) return {{file, {}}};
  }
  std::string hint;
  if (fs::exists(folder / "adapter_config.json")) hint = ". It holds an adapter, not a whole model";
  if (fs::exists(folder / "pytorch_model.bin") ||
      fs::exists(folder / "pytorch_model.bin.index.json"))
    hint = ". Its weights are pickled. Run `weightsync convert` on it first";
  if (const std::vector<FolderEntry> within = list_checkpoints(folder); !within.empty())
    hint = cat(". Name one checkpoint in it, such as ", within.back().path.string());
  throw Error(
      cat(folder.string(), " has neither ", kModelStem, kSingleSuffix, " nor ", kIndexFile, hint));
}

void read_weights(CheckpointFolder& into, const Path& path, std::set<std::string> listed) {
  const auto& file = into.files.emplace_back(File(path, File::kRead).map());
  try {
    for (StoredTensor& stored :
         parse_safetensors({file->data(), static_cast<size_t>(file->size())})) {
      listed.erase(stored.info.name());
      into.views.push_back(TensorView::contiguous(file->data() + stored.offset, stored.info.dtype,
                                                  stored.info.shape));
      into.tensors.push_back(std::move(stored.info));
      into.file_names.push_back(path.filename());
    }
    if (!listed.empty())
      throw Error(cat("it lacks ", *listed.begin(), ", which the index places there"));
  } catch (const std::exception& error) {
    throw restated(error, path.string() + ": ");
  }
}

void restore_ties(Manifest& tensors, const CheckpointMetadata& metadata) {
  const auto stored = positions_of(tensors);
  for (const TensorInfo& recorded : metadata.tensors) {
    const auto kept = std::ranges::find_if(
        recorded.names, [&](const std::string& name) { return stored.contains(name); });
    if (kept == recorded.names.end()) continue;
    for (const std::string& name : recorded.names) {
      if (!stored.contains(name)) tensors[stored.at(*kept)].names.push_back(name);
    }
  }
}

}  // namespace

Json config_in(const Path& folder) {
  const Path path = folder / kConfigFile;
  if (!fs::exists(path)) return nullptr;
  try {
    Json config = parse_python_json(read_text(path, kLargestHeader), path.string());
    if (!config.is_object()) throw Error(cat(path.string(), " does not hold a JSON object"));
    return config;
  } catch (const std::exception& error) {
    throw Error(Error::kCheckpoint, error.what());
  }
}

CheckpointFolder::CheckpointFolder(const Path& folder) {
  try {
    if (fs::exists(folder / kMetadataFile)) metadata = CheckpointMetadata::read(folder);
    if (metadata && metadata->exported == "none") return;
    for (const auto& [file, listed] : list_weights(folder))
      read_weights(*this, folder / file, listed);
    if (metadata && metadata->files.contains(kExtraFile))
      read_weights(*this, folder / kExtraFile, {});
    if (tensors.empty()) throw Error(cat(folder.string(), " holds no tensors"));
    check_names(tensors);
    if (metadata) restore_ties(tensors, *metadata);
  } catch (const std::exception& error) {
    throw Error(Error::kCheckpoint, error.what());
  }
}

std::vector<std::string> CheckpointFolder::damage(const Digests& digests) const {
  std::vector<std::string> problems;
  if (!metadata) return problems;
  auto expected = positions_of(metadata->tensors);
  for (const auto& [name, i] : positions_of(tensors)) {
    const auto found = expected.extract(name);
    if (found.empty()) {
      problems.push_back(cat(name, " was not saved with this checkpoint"));
    } else if (metadata->digests[found.mapped()] != digests[i]) {
      problems.push_back(cat(name, " has changed since it was saved, in ", file_names[i]));
    }
  }
  for (const auto& [name, i] : expected) problems.push_back(cat(name, " is missing"));
  return problems;
}

}  // namespace weightsync
