#include "trainer_side/stock/server.h"

namespace weightsync::trainer_side::stock {
namespace {

// The sources of these releases have been read.
constexpr int kOldest = 28;
constexpr int kFirstToTakeAnId = 30;  // of NCCL's
constexpr int kFirstToAlign = 35;
constexpr int kFirstToAlwaysReloadDirectly = 36;  // before, only with a weight transfer config
constexpr int kNewest = 36;

// As its version, this also tells a later trainer that the pause is not the user's.
constexpr const char* kIncomplete = "weightsync-incomplete";

Served served_by_vllm(const Json& config) {
  return {text_at(config, "/model"), text_at(config, "/tokenizer"), text_at(config, "/revision"),
          dtype_from_torch(text_at(config, "/dtype")), !text_at(config, "/quantization").empty()};
}

bool is_set(const Json& config, const char* flag) {
  return config.value(Json::json_pointer(cat("/parallel_config/", flag)), Json()) == true;
}

// That way of reloading fails midway on the weights that its CPU backend has repacked.
bool reloads_directly_on_a_cpu(const Identity& identity, const Json& config) {
  if (text_at(config, "/device_config/device") != "cpu") return false;
  const std::string mode = text_at(identity.info, "/vllm_env/VLLM_RELOAD_MODE");
  if (mode != "auto") return mode == "direct";
  const auto has = [&](const char* part) { return !config.value(part, Json()).is_null(); };
  if (has("lora_config")) return false;
  return has("weight_transfer_config") ||
         minor_release(identity.release).value_or(kNewest) >= kFirstToAlwaysReloadDirectly;
}

class Vllm final : public Server {
 public:
  Vllm(const ForeignServer& http, const Identity& identity, const Json& config)
      : Server(http, served_by_vllm(config.at("model_config"))),
        release_(identity.release),
        has_nccl_(text_at(config, "/weight_transfer_config/backend") == "nccl"),
        shares_its_replicas_(is_set(config, "data_parallel_external_lb") ||
                             is_set(config, "data_parallel_hybrid_lb")),
        cannot_reload_(reloads_directly_on_a_cpu(identity, config)),
        load_format_(text_at(config, "/load_config/load_format")),
        sources_{{"default", served().model}} {}

  int64_t packing() const override {
    const int minor = minor_release(release_).value_or(0);
    if (minor < kFirstToTakeAnId || minor > kNewest) {
      throw Error(cat("how vLLM ", release_, " takes broadcasts is not known. 0.", kFirstToTakeAnId,
                      " to 0.", kNewest, " are"));
    }
    if (!has_nccl_)
      throw Error("vLLM was started without --weight-transfer-config '{\"backend\": \"nccl\"}'");
    if (shares_its_replicas_)
      throw Error("some of its data-parallel replicas are behind other URLs");
    return minor < kFirstToAlign ? 1 : 16;
  }

  void require_loads_folders() const override {
    if (cannot_reload_) {
      throw Error(
          "on a CPU it cannot reload a folder in its direct way. Start it with "
          "VLLM_RELOAD_MODE=layerwise, or use the plugin");
    }
    for (const char* format :
         {"", "auto", "hf", "safetensors", "fastsafetensors", "runai_streamer"}) {
      if (load_format_ == format) return;
    }
    throw Error(
        cat("with --load-format ", load_format_, " it cannot reload a folder. Use the plugin"));
  }

  void begin(InFlight in_flight, Deadline deadline) override {
    is_touched_ = resumes_ = false;
    before_ = http().ask("/weight_info", nullptr, deadline).at("weight_version");
    const bool is_paused = http().ask("/is_paused", nullptr, deadline).at("is_paused");
    resumes_ = !is_paused || before_ == kIncomplete;
    if (is_paused && is_asleep(deadline).value_or(before_ != kIncomplete))
      post("/wake_up?tags=weights", deadline);
    pause_vllm(http(), is_paused ? InFlight::kKeep : in_flight, deadline);
    is_touched_ = true;
    loaded_.clear();
    label(kIncomplete, deadline);
  }

  void load(const Path& folder, int64_t /*step*/, Deadline deadline) override {
    const Json call{{"method", "reload_weights"}, {"kwargs", {{"weights_path", folder.string()}}}};
    http().ask("/collective_rpc", call, deadline);
    loaded_ = folder;
  }

  Checksums checksums(Deadline deadline) const override {
    const Json answer = http().ask_if_there("/weight_checker", {{"action", "checksum"}}, deadline);
    return answer.contains("checksums") ? answer["checksums"].get<Checksums>() : Checksums();
  }

  void end(int64_t step, Deadline deadline) override {
    // Not every release clears these as it pauses.
    const Json cleared =
        post("/reset_prefix_cache?reset_running_requests=true&reset_external=true", deadline);
    if (cleared.contains("success") && cleared["success"] == false)
      throw Error("vLLM could not clear its prefix cache");
    post("/reset_encoder_cache", deadline);
    label(cat(step), deadline);
    sources_ = {{cat(step), loaded_}};
    is_touched_ = false;
    resume(deadline);
  }

  std::string recover(Deadline deadline) override {
    if (is_touched_) {
      const auto source = sources_.find(before_);
      if (source == sources_.end() || source->second.empty()) return kServesNothing;
      load(source->second, 0, deadline);
      label(before_, deadline);
    }
    if (before_ == kIncomplete) return kServesNothing;
    resume(deadline);
    return kServesAsBefore;
  }

 private:
  Json post(const std::string& path, Deadline deadline) const {
    return http().ask(path, Json::object(), deadline);
  }
  void label(const std::string& version, Deadline deadline) const {
    http().ask("/update_weight_version", {{"new_version", version}}, deadline);
  }
  void resume(Deadline deadline) const {
    if (resumes_) post("/wake_up?tags=scheduling", deadline);
  }

  // A load into weights that are asleep would end the server. Only its metrics tell a sleep from a
  // pause, which waking would lift for a moment.
  std::optional<bool> is_asleep(Deadline deadline) const {
    std::istringstream lines(http_request(http().address, {}, "/metrics", nullptr, deadline).text);
    std::optional<bool> told;
    for (std::string line; std::getline(lines, line);) {
      if (!line.starts_with("vllm:engine_sleep_state{")) continue;
      if (line.find("\"awake\"") == std::string::npos && line.ends_with(" 1.0")) return true;
      told = false;
    }
    return told;
  }

  std::string release_;
  bool has_nccl_;
  bool shares_its_replicas_;
  bool cannot_reload_;
  std::string load_format_;
  std::map<std::string, Path> sources_;  // of the version that it may be serving
  std::string before_;
  Path loaded_;
  bool resumes_ = false;
  bool is_touched_ = false;
};

}  // namespace

std::unique_ptr<Server> vllm_server(const ForeignServer& http, const Identity& identity) {
  if (minor_release(identity.release).value_or(kOldest) < kOldest)
    throw Error(
        cat("it is vLLM ", identity.release, ", and 0.", kOldest, " is the oldest that works"));
  return std::make_unique<Vllm>(http, identity, identity.info.at("vllm_config"));
}

}  // namespace weightsync::trainer_side::stock
