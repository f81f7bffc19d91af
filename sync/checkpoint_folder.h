// Reads a Hugging Face safetensors folder, ours or anyone's. docs/formats.md has the layout.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "sync/record.h"

namespace weightsync {

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kAdapterFile = "adapter_model.safetensors";
constexpr const char* kTrainableFile = "trainable.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

struct CheckpointFolder {
  /// Maps the files, and reads no tensor. Throws a checkpoint error that names the file at fault.
  explicit CheckpointFolder(const Path& folder);

  /// Compares the digests that the tensors have now with the record. A line for each problem.
  std::vector<std::string> damage(const std::vector<std::string>& digests) const;

  /// A tied name that the record lists and the files leave out is another name of its tensor.
  Manifest tensors;
  std::vector<TensorView> views;
  std::vector<std::string> homes;  // the file that each lies in
  std::optional<Record> record;    // only in a folder of ours
  std::vector<std::shared_ptr<Mapping>> files;
};

}  // namespace weightsync
