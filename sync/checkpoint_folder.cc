#include "sync/checkpoint_folder.h"

#include <map>
#include <set>

#include "sync/json.h"
#include "sync/safetensors.h"

namespace weightsync {
namespace {

namespace fs = std::filesystem;

// Runs `read` on a JSON file, and puts the file's name before any complaint about its content.
template <typename Read>
auto read_json(const Path& path, const Read& read) {
  const Json json = parse_json(read_text(path, kLargestHeader), path.string());
  try {
    return read(json);
  } catch (const std::exception& error) {
    throw restated(error, path.string() + ": ");
  }
}

Record record_from(const Json& json) {
  if (!json.at("format").is_number()) throw Error("its format is not a number");
  if (json["format"] != kRecordFormat) {
    throw Error(cat("it has format ", dump_json(json["format"]), ", and this release reads format ",
                    kRecordFormat, ". Upgrade weightsync"));
  }
  Record record{json.at("step"), json.at("version_id"), json.at("tensors").get<Manifest>(), {}};
  for (const Json& tensor : json["tensors"]) record.digests.push_back(tensor.at("digest"));
  check_names(record.tensors);
  if (json.at("digest") != version_digest(record.tensors, record.digests)) {
    throw Error("its tensors do not add up to its digest, so it was damaged or edited");
  }
  return record;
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
  // As in from_pretrained, a single file goes before an index.
  if (fs::exists(folder / kSingleFile)) return {{kSingleFile, {}}};
  if (fs::exists(folder / kIndexFile)) return read_json(folder / kIndexFile, listing_from);
  if (fs::exists(folder / kAdapterFile) && fs::exists(folder / kRecordFile))
    return {{kAdapterFile, {}}};
  std::string hint;
  if (fs::exists(folder / "adapter_config.json")) hint = ". It holds an adapter, not a whole model";
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (fs::exists(entry.path() / kRecordFile))
      hint = cat(". Name one checkpoint in it, such as ", entry.path().string());
  }
  throw Error(cat(folder.string(), " has neither ", kSingleFile, " nor ", kIndexFile, hint));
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
    }
    if (!listed.empty())
      throw Error(cat("it lacks ", *listed.begin(), ", which the index places there"));
  } catch (const std::exception& error) {
    throw restated(error, path.string() + ": ");
  }
}

void restore_ties(Manifest& tensors, const Record& record) {
  const auto stored = positions_of(tensors);
  for (const TensorInfo& recorded : record.tensors) {
    const auto kept = std::ranges::find_if(
        recorded.names, [&](const std::string& name) { return stored.contains(name); });
    if (kept == recorded.names.end()) continue;
    for (const std::string& name : recorded.names) {
      if (!stored.contains(name)) tensors[stored.at(*kept)].names.push_back(name);
    }
  }
}

}  // namespace

std::string Record::text() const {
  Json listed = tensors;
  for (size_t i = 0; i < tensors.size(); ++i) {
    listed[i].erase("role");
    listed[i]["digest"] = digests[i];
  }
  return dump_json({{"format", kRecordFormat},
                    {"step", step},
                    {"version_id", version_id},
                    {"digest", version_digest(tensors, digests)},
                    {"tensors", listed}},
                   1) +
         "\n";
}

CheckpointFolder::CheckpointFolder(const Path& folder) {
  try {
    for (const auto& [file, listed] : list_weights(folder)) {
      read_weights(*this, folder / file, listed);
      is_adapter = file == kAdapterFile;
    }
    if (tensors.empty()) throw Error(cat(folder.string(), " holds no tensors"));
    check_names(tensors);
    if (fs::exists(folder / kRecordFile)) {
      record = read_json(folder / kRecordFile, record_from);
      restore_ties(tensors, *record);
    }
  } catch (const std::exception& error) {
    throw Error(Error::kCheckpoint, error.what());
  }
}

std::vector<std::string> CheckpointFolder::damage(const std::vector<std::string>& digests) const {
  std::vector<std::string> problems;
  if (!record) return problems;
  auto expected = positions_of(record->tensors);
  for (const auto& [name, i] : positions_of(tensors)) {
    const auto found = expected.extract(name);
    if (found.empty()) {
      problems.push_back(cat(name, " was not saved with this checkpoint"));
    } else if (record->digests[found.mapped()] != digests[i]) {
      problems.push_back(cat(name, " has changed since it was saved"));
    }
  }
  for (const auto& [name, i] : expected) problems.push_back(cat(name, " is missing"));
  return problems;
}

}  // namespace weightsync
