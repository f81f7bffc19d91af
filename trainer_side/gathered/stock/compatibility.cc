#include "trainer_side/gathered/stock/compatibility.h"

#include "sync/base/environment.h"
#include "sync/checkpoint/loaded_tensors.h"
#include "sync/model/name_match.h"
#include "trainer_side/gathered/stock/handoff_dir.h"

namespace weightsync::trainer_side::stock {
namespace {

namespace fs = std::filesystem;

// Returns the larger of `depth` and one more than the number after "layers." in `name`.
int64_t depth_after(int64_t depth, const std::string& name) {
  constexpr std::string_view kLayers = "layers.";
  const size_t at = name.find(kLayers);
  if (at == std::string::npos) return depth;
  const int64_t number = std::strtoll(&name[at + kLayers.size()], nullptr, 10);
  return std::max(depth, std::min<int64_t>(number, INT32_MAX) + 1);
}

Path hub_cache() {
  const auto setting = [](const char* name) { return Path(environment_variable(name)); };
  if (!setting("HF_HUB_CACHE").empty()) return setting("HF_HUB_CACHE");
  if (!setting("HF_HOME").empty()) return setting("HF_HOME") / "hub";
  const Path caches = setting("XDG_CACHE_HOME");
  return (caches.empty() ? setting("HOME") / ".cache" : caches) / "huggingface/hub";
}

Path folder_of(std::string name, const ServedModel& served) {
  if (name.starts_with('/') || fs::is_directory(name)) return name;
  if (const size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
  const Path repository = hub_cache() / ("models--" + name);
  const std::string revision = served.revision.empty() ? "main" : served.revision;
  const Path reference = repository / "refs" / revision;
  return repository / "snapshots" / (fs::exists(reference) ? read_text(reference, 100) : revision);
}

bool has_fp8(const Manifest& tensors) {
  return std::ranges::find(tensors, DType::kF8E4M3, &TensorInfo::dtype) != tensors.end();
}

}  // namespace

CompatibilityCheck::CompatibilityCheck(ServedModel served) : served_(std::move(served)) {
  try {
    read_checkpoint();
  } catch (const std::exception&) {
    tensors_.clear();  // the checkpoint is only on the engine's own disk
  }
  for (const TensorInfo& info : tensors_) first_names_.insert(info.name());
}

void CompatibilityCheck::read_checkpoint() {
  // Once the engine has loaded one of our folders, only its tokenizer path still names the original
  // checkpoint.
  const Path folder = folder_of(
      HandoffDir::may_have_made(served_.model) ? served_.tokenizer : served_.model, served_);
  const Json stored =
      config_in(served_.config_source.empty() ? folder : folder_of(served_.config_source, served_));
  config_ = config_from(served_.with_overrides(stored));
  const Json config = config_ ? config_json(config_) : stored;
  const std::string architecture = config.at("architectures").at(0);
  const Json& of_text = config.contains("text_config") ? config["text_config"] : config;
  const LoadSettings settings{
      .layers = of_text.value("num_hidden_layers", 0),
      .ties_head = config.value("tie_word_embeddings", of_text.value("tie_word_embeddings", false)),
      .has_head = architecture.ends_with("ForCausalLM") || architecture.ends_with("LMHeadModel")};
  tensors_ = loaded_tensors(CheckpointFolder(folder), settings).tensors;
}

std::set<std::string> CompatibilityCheck::in_fp32() const {
  std::set<std::string> names;
  for (const TensorInfo& info : tensors_) {
    if (info.dtype == DType::kF32 && info.role == Role::kBuffer) names.insert(info.name());
  }
  return names;
}

// If the engine's config cannot be read, its overrides must at least leave the trainer's config
// unchanged.
void CompatibilityCheck::require_config(const SharedConfig& trainers) const {
  const Json ours = config_json(trainers);
  require_same_config(trainers, config_ || !ours.contains("model_type")
                                    ? config_
                                    : config_from(served_.with_overrides(ours)));
}

void CompatibilityCheck::require(const Manifest& version) const {
  // The engine's loader would silently mistake plain values for FP8 codes, or the reverse.
  const bool needs_fp8 =
      tensors_.empty() ? served_.is_quantised.value_or(has_fp8(version)) : has_fp8(tensors_);
  if (needs_fp8 != has_fp8(version)) {
    throw Error(Error::kMismatch,
                needs_fp8
                    ? "it is quantised. If its checkpoint is in FP8, give the Publisher "
                      "dtype=Fp8() with the same kind of scales. If that is dense, it must "
                      "be readable here, under the same name"
                    : "it was started from a checkpoint that is not in FP8. Give another dtype");
  }
  if (!tensors_.empty()) match_names(version, tensors_);
}

void CompatibilityCheck::require_equal_tied(const Manifest& version, const Digests& digests) const {
  if (!tensors_.empty()) match_names(version, tensors_).require_equal_tied(version, digests);
}

void CompatibilityCheck::require_as_deep(const Manifest& version,
                                         const Checksums& checksums) const {
  if (!tensors_.empty()) return;
  int64_t ours = 0;
  int64_t theirs = 0;
  for (const TensorInfo& info : version) ours = depth_after(ours, info.name());
  for (const auto& [name, checksum] : checksums) theirs = depth_after(theirs, name);
  if (ours == theirs || ours == 0 || theirs == 0) return;
  throw Error(Error::kMismatch, cat("its model has ", theirs, " layers, and the trainer's ", ours));
}

}  // namespace weightsync::trainer_side::stock
