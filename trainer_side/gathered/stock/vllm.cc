// Updates a stock vLLM through its HTTP API.
#include "sync/engines/engine_config.h"
#include "sync/engines/vllm_pause.h"
#include "sync/gpu/nccl.h"
#include "sync/net/socket.h"
#include "sync/transport/transport.h"
#include "trainer_side/gathered/stock/nccl_broadcast.h"
#include "trainer_side/gathered/stock/nccl_peer.h"
#include "trainer_side/gathered/stock/server.h"

namespace weightsync::trainer_side::stock {
namespace {

// Minor releases (0.x) of vLLM. The sources of kOldest to kNewest have been checked.
constexpr int kOldest = 28;
constexpr int kFirstToTakeAnId = 30;  // accepts an NCCL unique id
constexpr int kFirstToAlign = 35;
constexpr int kFirstToAlwaysReloadDirectly = 36;  // earlier: only with a weight transfer config
constexpr int kFirstToReloadItsDraft = 36;
constexpr int kNewest = 36;

// While vLLM's workers have this attribute, the pause was made by a trainer, which may have died
// since. The weight version cannot carry this mark during a drain, because it labels the tokens of
// the requests in flight.
constexpr const char* kPauseMark = "paused_by_weightsync";

ServedModel served_by_vllm(const Json& config) {
  return {text_at(config, "/model"),
          text_at(config, "/tokenizer"),
          text_at(config, "/revision"),
          dtype_from_torch(text_at(config, "/dtype")),
          !text_at(config, "/quantization").empty(),
          text_at(config, "/hf_config_path"),
          [config](const Json& stored) { return config_in_vllm(stored, config); }};
}

std::string vllm_label(const EngineApi& http, Deadline deadline) {
  return http.ask("/weight_info", nullptr, deadline).at("weight_version");
}

bool is_vllm_paused(const EngineApi& http, Deadline deadline) {
  return http.ask("/is_paused", nullptr, deadline).at("is_paused");
}

bool is_set(const Json& config, const char* flag) {
  return config.value(Json::json_pointer(cat("/parallel_config/", flag)), Json()) == true;
}

// A direct reload fails midway on the weights that vLLM's CPU backend has repacked.
bool reloads_directly_on_a_cpu(const EngineIdentity& identity, const Json& config) {
  if (text_at(config, "/device_config/device") != "cpu") return false;
  const std::string mode = text_at(identity.info, "/vllm_env/VLLM_RELOAD_MODE");
  if (mode != "auto") return mode == "direct";
  const auto has = [&](const char* part) { return !config.value(part, Json()).is_null(); };
  if (has("lora_config")) return false;
  return has("weight_transfer_config") ||
         minor_release(identity.release).value_or(kNewest) >= kFirstToAlwaysReloadDirectly;
}

// If the speculative draft model is stored in the model's checkpoint, vLLM reloads the draft from
// the same folder.
bool reloads_a_draft(const EngineIdentity& identity, const Json& config) {
  const std::string draft = text_at(config, "/speculative_config/draft_model_config/model");
  const std::string method = text_at(config, "/speculative_config/method");
  return !draft.empty() && draft == text_at(config, "/model_config/model") &&
         !method.starts_with("ngram") && method != "suffix" &&
         minor_release(identity.release).value_or(kNewest) >= kFirstToReloadItsDraft;
}

// An update pauses vLLM, labels its weights kIncomplete, loads, labels them with the step, and
// resumes. A pause that the user made is left in place.
class Vllm final : public Server {
 public:
  Vllm(const EngineApi& http, const EngineIdentity& identity, const Json& config)
      : Server(http, served_by_vllm(config.at("model_config"))),
        pause_(http),
        info_(identity.info),
        release_(identity.release),
        has_nccl_(text_at(config, "/weight_transfer_config/backend") == "nccl"),
        shares_its_replicas_(is_set(config, "data_parallel_external_lb") ||
                             is_set(config, "data_parallel_hybrid_lb")),
        cannot_reload_(reloads_directly_on_a_cpu(identity, config)),
        reloads_a_draft_(reloads_a_draft(identity, config)),
        load_format_(text_at(config, "/load_config/load_format")),
        sources_{{"default", served().model}} {}

  void require_takes_broadcasts() const override {
    if (minor_release(release_).value_or(kNewest) < kFirstToTakeAnId)
      throw Error(
          cat("vLLM ", release_, " takes no NCCL id, as 0.", kFirstToTakeAnId, " and later do"));
    if (!has_nccl_)
      throw Error("vLLM was started without --weight-transfer-config '{\"backend\": \"nccl\"}'");
    if (shares_its_replicas_)
      throw Error("some of its data-parallel replicas are behind other URLs");
  }

  DirectRoute direct_route(const RouteOptions& options) override {
    require_takes_broadcasts();
    if (!options.device.is_gpu()) throw Error("the trainer's model is on the CPU");
    if (http().address.is_secure && options.transport != "nccl")
      throw Error(cannot_encrypt("nccl"));
    const int gpu = options.device.index;
    require_nccl_peer(
        info_, {gpu::nccl::version(), gpu, is_loopback(numeric_address(http().address.host))});
    return {"nccl", [this, gpu](int64_t /*bucket_bytes*/, Deadline deadline) {
              return std::make_shared<NcclBroadcaster>(http(), gpu, alignment(), deadline);
            }};
  }

  void require_loads_folders() const override {
    if (reloads_a_draft_) {
      throw Error(
          "vLLM would also reload its speculative draft from the folder, which holds no draft "
          "layers. Use the plugin or its nccl backend, or start it without --speculative-config");
    }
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

  void wake_weights(Deadline deadline) override {
    if (!is_paused(deadline) || !is_asleep(deadline).value_or(version(deadline) != kIncomplete))
      return;
    // If only the weights were asleep, waking them also lifts the pause.
    http().ask("/wake_up?tags=weights", Json::object(), deadline);
    if (!is_paused(deadline))
      http().ask("/pause?mode=keep&clear_cache=false", Json::object(), deadline);
  }

  void begin(InFlight in_flight, Deadline deadline) override {
    may_have_changed_ = owns_pause_ = has_ended_ = false;
    previous_version_ = version(deadline);
    const bool was_paused = is_paused(deadline);
    const bool is_half_loaded = previous_version_ == kIncomplete;
    const bool may_run = !was_paused || (!is_half_loaded && is_marked(deadline));
    owns_pause_ = may_run || is_half_loaded;
    if (owns_pause_) on_workers("__setattr__", {kPauseMark, ""}, deadline);
    may_run ? pause_.pause(in_flight, deadline)
            : pause_.extend(in_flight, is_half_loaded, deadline);
    may_have_changed_ = true;
    loaded_.clear();
    label(kIncomplete, deadline);
  }

  void load(const Path& folder, int64_t /*step*/, Deadline deadline) override {
    const Json call{{"method", "reload_weights"}, {"kwargs", {{"weights_path", folder.string()}}}};
    try {
      http().ask("/collective_rpc", call, deadline);
    } catch (const Error& cause) {
      throw failure_to_load(cause, folder);
    }
    loaded_ = folder;
  }

  Checksums checksums(Deadline deadline) const override {
    const Json answer = http().ask_if_there("/weight_checker", {{"action", "checksum"}}, deadline);
    return answer.contains("checksums") ? answer["checksums"].get<Checksums>() : Checksums();
  }

  void end(int64_t step, Deadline deadline) override {
    pause_.clear_caches(deadline);  // not every release does this when it pauses
    label(cat(step), deadline);
    sources_ = {{cat(step), loaded_}};
    may_have_changed_ = false;
    has_ended_ = true;
    resume(deadline);
  }

  std::string recover(Deadline deadline) override {
    if (may_have_changed_) {
      const auto source = sources_.find(previous_version_);
      if (source == sources_.end() || source->second.empty()) return kServesNothing;
      load(source->second, 0, deadline);
      label(previous_version_, deadline);
    }
    if (previous_version_ == kIncomplete && !has_ended_) return kServesNothing;
    try {
      resume(deadline);
    } catch (const Error&) {
      return kStaysPaused;
    }
    return has_ended_ ? "The engine serves the new version all the same." : kServesAsBefore;
  }

 private:
  // Of the tensors in a packed broadcast.
  int64_t alignment() const {
    const int minor = minor_release(release_).value_or(kNewest + 1);
    if (minor > kNewest) return kUnpacked;  // the packing has changed before
    return minor < kFirstToAlign ? 1 : 16;
  }
  std::string version(Deadline deadline) const { return vllm_label(http(), deadline); }
  bool is_paused(Deadline deadline) const { return is_vllm_paused(http(), deadline); }
  Json on_workers(const char* method, const std::vector<std::string>& arguments,
                  Deadline deadline) const {
    return http().ask("/collective_rpc", {{"method", method}, {"args", arguments}}, deadline);
  }
  bool is_marked(Deadline deadline) const {
    const Json names = on_workers("__dir__", {}, deadline).at("results").at(0);
    return std::find(names.begin(), names.end(), kPauseMark) != names.end();
  }
  void label(const std::string& version, Deadline deadline) const {
    http().ask("/update_weight_version", {{"new_version", version}}, deadline);
  }
  void resume(Deadline deadline) {
    if (!owns_pause_) return;
    pause_.resume(deadline);
    owns_pause_ = false;
    try {
      on_workers("__delattr__", {kPauseMark}, deadline);
    } catch (const Error&) {
      return;  // vLLM is serving, and the next update removes the mark
    }
  }

  // Only vLLM's metrics tell sleep from a pause. Waking a paused vLLM would briefly resume it.
  std::optional<bool> is_asleep(Deadline deadline) const {
    const std::string metrics =
        http_request(http().address, {}, "/metrics", nullptr, deadline).text;
    const auto all = metric_in(metrics, "vllm:engine_sleep_state");
    if (!all) return std::nullopt;
    return *all > metric_in(metrics, "vllm:engine_sleep_state", "\"awake\"").value_or(0);
  }

  VllmPause pause_;
  Json info_;
  std::string release_;
  bool has_nccl_;
  bool shares_its_replicas_;
  bool cannot_reload_;
  bool reloads_a_draft_;
  std::string load_format_;
  // Where the version that vLLM may be serving can be reloaded from, by its label.
  std::map<std::string, Path> sources_;
  std::string previous_version_;  // the weight version before this update
  Path loaded_;
  bool owns_pause_ = false;        // whether the pause is ours to lift
  bool may_have_changed_ = false;  // whether this update may have changed the weights
  bool has_ended_ = false;
};

}  // namespace

ServerState vllm_state(const EngineApi& http, Deadline deadline) {
  return {vllm_label(http, deadline), is_vllm_paused(http, deadline)};
}

std::unique_ptr<Server> vllm_server(const EngineApi& http, const EngineIdentity& identity) {
  if (minor_release(identity.release).value_or(kOldest) < kOldest)
    throw Error(
        cat("it is vLLM ", identity.release, ", and 0.", kOldest, " is the oldest that works"));
  return std::make_unique<Vllm>(http, identity, identity.info.at("vllm_config"));
}

}  // namespace weightsync::trainer_side::stock
