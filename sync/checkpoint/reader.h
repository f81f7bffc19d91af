// Reads a Hugging Face safetensors folder, whether or not weightsync wrote it. docs/formats.md has
// the layout.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "sync/checkpoint/metadata.h"

namespace weightsync {

/// What the names of a model's files begin with, in transformers and in diffusers.
constexpr const char* kModelStem = "model";
constexpr const char* kDiffusersStem = "diffusion_pytorch_model";
constexpr const char* kSingleSuffix = ".safetensors";
constexpr const char* kIndexSuffix = ".safetensors.index.json";

constexpr const char* kConfigFile = "config.json";
/// Holds the tensors that are outside the model, such as a value head.
constexpr const char* kExtraFile = "extra.safetensors";
constexpr const char* kAdapterFile = "adapter_model.safetensors";
constexpr const char* kTrainableFile = "trainable.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

struct CheckpointFolder {
  /// Maps the files, and reads no tensor. Throws a checkpoint error that names the file at fault.
  explicit CheckpointFolder(const Path& folder);

  /// Compares the tensors' current digests with the metadata. Returns a line for each problem.
  std::vector<std::string> damage(const Digests& digests) const;

  /// If the metadata lists a tied name that the files omit, it is added to the names of its tensor.
  Manifest tensors;
  std::vector<TensorView> views;
  std::vector<std::string> file_names;         // the file that each tensor is in
  std::optional<CheckpointMetadata> metadata;  // set only if weightsync wrote the folder
  std::vector<std::shared_ptr<Mapping>> files;
};

/// Returns the folder's config.json, or null if it has none. Throws a checkpoint error that names
/// the file.
Json config_in(const Path& folder);

}  // namespace weightsync
