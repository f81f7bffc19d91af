#include "sync/checkpoint/metadata.h"

#include "sync/checkpoint/safetensors.h"

namespace weightsync {
namespace {

std::string checksum_of(const Json& fields) {
  return Hasher().add(dump_json(fields)).hex();
}

CheckpointMetadata metadata_from(Json json) {
  if (!json.at("format").is_number()) throw Error("its format is not a number");
  const Json checksum = json.value("checksum", Json());
  json.erase("checksum");
  const bool is_intact = checksum == checksum_of(json);
  if (json["format"] != kCheckpointFormat) {
    const std::string message =
        cat("it has format ", dump_json(json["format"]), ", and this release reads format ",
            kCheckpointFormat, ". Upgrade weightsync");
    if (is_intact) throw NewerFormat(Error::kCheckpoint, message);
    throw Error(message + ", unless the file is damaged");
  }
  if (!is_intact) throw Error("it does not match its checksum, so it was damaged or edited");
  CheckpointMetadata metadata{.step = json.at("step"),
                              .version_id = json.at("version_id"),
                              .run = json.at("run"),
                              .restarts = json.at("restarts"),
                              .time = json.at("time"),
                              .metrics = json.at("metrics"),
                              .name = json.at("name"),
                              .is_named = json.at("named"),
                              .is_past_step = json.at("past_step"),
                              .exported = json.at("export"),
                              .tensors = json.at("tensors").get<Manifest>(),
                              .files = json.at("files")};
  if (!json.at("epoch").is_null()) metadata.epoch = json["epoch"];
  if (json.contains("resumed_from"))
    metadata.resumed_from = {json["resumed_from"].at("restarts"), json["resumed_from"].at("step")};
  for (const Json& tensor : json["tensors"]) metadata.digests.push_back(tensor.at("digest"));
  check_names(metadata.tensors);
  for (const auto& [name, file_checksum] : metadata.files) {
    if (!stays_inside(name)) throw Error(cat(name, " lies outside the folder"));
  }
  return metadata;
}

}  // namespace

void to_json(Json& json, const FileChecksum& file_checksum) {
  json = {{"bytes", file_checksum.bytes}, {"digest", file_checksum.digest}};
  if (!file_checksum.tensors.empty()) json["tensors"] = file_checksum.tensors;
}

void from_json(const Json& json, FileChecksum& file_checksum) {
  file_checksum = {json.at("bytes"), json.at("digest"), json.value("tensors", "")};
}

CheckpointMetadata CheckpointMetadata::read(const Path& checkpoint) {
  const Path path = checkpoint / kMetadataFile;
  Json json;
  try {
    json = parse_json(read_text(path, kLargestHeader), path.string());
  } catch (const std::exception& error) {
    throw Error(Error::kCheckpoint, error.what());
  }
  try {
    return metadata_from(std::move(json));
  } catch (const NewerFormat& error) {
    throw NewerFormat(Error::kCheckpoint, cat(path.string(), ": ", error.what()));
  } catch (const std::exception& error) {
    throw Error(Error::kCheckpoint, cat(path.string(), ": ", error.what()));
  }
}

Json CheckpointMetadata::summary() const {
  return {{"step", step},       {"version_id", version_id},
          {"run", run},         {"restarts", restarts},
          {"time", time},       {"epoch", epoch ? Json(*epoch) : Json()},
          {"metrics", metrics}, {"name", name},
          {"named", is_named},  {"past_step", is_past_step},
          {"export", exported}};
}

// The text ends without a newline, so that even the loss of one byte makes it invalid.
std::string CheckpointMetadata::text() const {
  Json fields = summary();
  Json& listed = fields["tensors"] = tensors;
  for (size_t i = 0; i < tensors.size(); ++i) {
    listed[i].erase("role");
    listed[i]["digest"] = digests[i];
  }
  fields["format"] = kCheckpointFormat;
  fields["digest"] = version_digest(tensors, digests);
  fields["files"] = files;
  if (resumed_from)
    fields["resumed_from"] = {{"restarts", resumed_from->restarts}, {"step", resumed_from->step}};
  fields["checksum"] = checksum_of(fields);
  return dump_json(fields, 1);
}

bool stays_inside(const std::string& name) {
  const Path path = name;
  return path.is_relative() && path.has_filename() && name.find('\0') == std::string::npos &&
         std::ranges::none_of(path, [](const Path& part) { return part == "." || part == ".."; });
}

}  // namespace weightsync
