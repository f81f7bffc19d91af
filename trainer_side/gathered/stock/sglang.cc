// Updates a stock SGLang through its HTTP API.
#include <thread>

#include "sync/base/environment.h"
#include "sync/base/interrupt.h"
#include "sync/engines/engine_config.h"
#include "sync/net/socket.h"
#include "trainer_side/gathered/stock/handoff_dir.h"
#include "trainer_side/gathered/stock/server.h"
#include "trainer_side/gathered/stock/sglang_drain.h"

namespace weightsync::trainer_side::stock {
namespace {

constexpr const char* kReloadRoute = "/update_weights_from_disk";

Error drain_timed_out(std::string_view unfinished) {
  return Error(cat("SGLang did not ", unfinished,
                   " in time. Raise drain_timeout, or give in_flight='keep' or 'abort'"));
}

// SGLang reports quantisation only if a flag asked for it, but the model's name often shows it.
ServedModel served_by_sglang(const Json& info) {
  const std::string model = text_at(info, "/model_path");
  const bool is_quantised = !text_at(info, "/quantization").empty() ||
                            model.find("FP8") != std::string::npos ||
                            model.find("-fp8") != std::string::npos;
  return {model,
          text_at(info, "/tokenizer_path"),
          text_at(info, "/revision"),
          dtype_from_torch(text_at(info, "/dtype")),
          is_quantised ? std::optional(true) : std::nullopt,
          "",
          [info](const Json& stored) { return config_in_sglang(stored, info); }};
}

bool has_memory_saver(const Json& info) {
  return info.value("enable_memory_saver", Json()) == true;
}

std::string sglang_label(const EngineApi& http, Deadline deadline) {
  Json info = http.ask_if_there("/model_info", nullptr, deadline);
  if (info.is_null()) info = http.ask_if_there("/get_model_info", nullptr, deadline);
  return text_at(info, "/weight_version");
}

// SGLang is "not ready" while it is paused, but also during its warm-up, and after a health check
// has timed out. /ping fails only in the last two cases. An invalid request then tells whether
// SGLang is paused as well: a pause holds the request, and otherwise SGLang refuses it at once. The
// request never reaches the scheduler.
bool is_sglang_paused(const EngineApi& http, Deadline deadline) {
  if (http_request(http.address, {}, "/ready", nullptr, deadline).status != 503) return false;
  if (http_request(http.address, http.token, "/ping", nullptr, deadline).status != 503) return true;
  const Json invalid{{"input_ids", Json::array({1})}, {"sampling_params", {{"temperature", -1}}}};
  const Deadline soon = after(std::min(seconds_until(deadline) / 2, 3.0));
  try {
    http_request(http.address, http.token, "/generate", invalid, soon);
  } catch (const Error&) {
    if (has_passed(soon)) return true;
    throw;
  }
  return false;
}

// Returns the API with the admin key, after testing the key with an empty reload request. That
// request passes authentication and then fails validation, so it changes nothing.
EngineApi admin_of(const EngineApi& http) {
  const std::string key = environment_variable("WEIGHTSYNC_ADMIN_KEY");
  EngineApi admin{http.address, key.empty() ? http.token : Token::from(key)};
  const int status =
      http_request(admin.address, admin.token, kReloadRoute, Json::object(), after(10)).status;
  if (status == 403) {
    throw Error(Error::kEngine,
                "SGLang has no admin key, without which it takes no weights. Start it with "
                "--admin-api-key KEY, and give that key as token= or in WEIGHTSYNC_TOKEN");
  }
  if (status == 401) {
    throw Error(Error::kEngine,
                "SGLang takes weights only with its --admin-api-key. Give that key as token= or in "
                "WEIGHTSYNC_TOKEN, or in WEIGHTSYNC_ADMIN_KEY if the token is its --api-key");
  }
  return admin;
}

// A reload runs under a pause. Without one it would drain by itself, but SGLang cannot flush its
// cache in the step in which its last request ends, and new requests would then use the old
// version's cache.
//
// SGLang before 1.0 has no other way to drain, so there the reload waits for the requests in
// flight, even after our call has timed out. `recover` must not pause SGLang then, because that
// would let a second reload overtake the requests. It points the link away from the folder instead.
class Sglang final : public Server {
 public:
  Sglang(const EngineApi& http, const EngineIdentity& identity)
      : Server(http, served_by_sglang(identity.info)),
        admin_(admin_of(http)),
        name_(text_at(identity.info, "/served_model_name")),
        is_before_1_(identity.release.starts_with("0.")),
        may_release_memory_(has_memory_saver(identity.info)),
        has_one_host_(identity.info.value("nnodes", Json(1)) == 1),
        info_(identity.info) {}

  void require_takes_broadcasts() const override {
    if (is_before_1_) throw Error("SGLang before 1.0 has no calls that begin and end an update");
    if (info_.value("dp_size", Json(1)) != 1) throw Error("SGLang takes no tensors with --dp-size");
    if (info_.value("pp_size", Json(1)) != 1)
      throw Error("SGLang does not tell when its later pipeline stages have taken a tensor");
    if (info_.value("tokenizer_worker_num", Json(1)) != 1)
      throw Error("with --tokenizer-worker-num, SGLang cannot drain all of its requests at once");
  }

  DirectRoute direct_route(const RouteOptions& options) override {
    require_takes_broadcasts();
    if (!options.torch.open) throw Error("SGLang takes tensors only from a trainer in Python");
    const bool is_on_cpu = text_at(info_, "/device") == "cpu";
    const SglangSessionOptions session{.admin = admin_,
                                       .route = route_for(options, is_on_cpu),
                                       .workers = info_.at("tp_size"),
                                       .is_engine_on_cpu = is_on_cpu,
                                       .device = options.device};
    return {session.route, [this, session, open = options.torch.open](int64_t bytes, Deadline by) {
              SglangSessionOptions sized = session;
              sized.bucket_bytes = bytes;
              std::shared_ptr<BucketSender> opened = open(sized, by);
              session_ = opened;
              return opened;
            }};
  }

  void require_loads_folders() const override {
    if (!has_draft()) return;
    throw Error(
        "SGLang would load each version into its draft model too, if it reloaded a folder. Use "
        "the plugin");
  }

  // By default the model's name is its path, so a name that follows the path is expected to change.
  void require_keeps_its_name(const Path& link) const override {
    if (name_.empty() || name_ == served().model || name_ == link.string()) return;
    if (HandoffDir::may_have_made(served().model)) return;
    throw Error(Error::kEngine,
                cat("SGLang renames its model after the path that it reloads, so it would stop "
                    "answering to '",
                    name_, "'. Start it without --served-model-name",
                    link.empty() ? "" : cat(", or with --served-model-name ", link.string())));
  }

  // From SGLang 1.0, this call does nothing if the weights have not been released.
  void wake_weights(Deadline deadline) override {
    if (!is_before_1_) admin_.ask("/resume_memory_occupation", {{"tags", {"weights"}}}, deadline);
  }

  void begin(InFlight in_flight, Deadline deadline) override {
    in_flight_ = in_flight;
    may_have_changed_ = has_labelled_ = false;
    waiting_reload_.clear();
    previous_version_ = label(deadline);
    owns_pause_ |= previous_version_ == kIncomplete;
    read_state(deadline);
    if (in_flight == InFlight::kFinish) require_none_frozen(deadline);
    const bool is_users_pause = is_paused_ && !owns_pause_;
    const bool drains =
        in_flight == InFlight::kFinish && !is_paused_ && !lacks_kv_cache_ && !is_before_1_;
    if (drains) pause_once_idle(deadline);
    if (!needs_pause(deadline)) return;
    pause("retract", deadline);
    owns_pause_ = !is_users_pause;
    if (session_.expired()) return;  // a reload aborts requests and flushes the cache by itself
    if (in_flight == InFlight::kAbort)
      admin_.ask("/abort_request", {{"abort_all", true}}, deadline);
    if (!drains) admin_.ask("/flush_cache", Json::object(), deadline);
  }

  void note_sending() override { may_have_changed_ = true; }
  bool drains_in_load() const override { return is_before_1_; }

  void load(const Path& folder, int64_t step, Deadline deadline) override {
    const Json request{{"model_path", HandoffDir::link_to(folder).string()},
                       {"weight_version", owns_pause_ && is_paused_ ? kIncomplete : cat(step)},
                       {"abort_all_requests", in_flight_ == InFlight::kAbort},
                       {"load_format", "auto"},
                       {"flush_cache", true}};
    may_have_changed_ = is_paused_;
    if (!is_paused_) waiting_reload_ = folder;
    HttpAnswer answer;
    try {
      answer = http_request(admin_.address, admin_.token, kReloadRoute, request, deadline);
    } catch (const Error&) {
      if (is_paused_ || in_flight_ != InFlight::kFinish || !has_passed(deadline)) throw;
      throw drain_timed_out("finish its requests in flight and load the version");
    }
    waiting_reload_.clear();
    const bool is_refused = answer.status == 401 || answer.status == 403;
    const bool found_no_files =
        answer.text.find("Failed to get weights iterator") != std::string::npos;
    may_have_changed_ = !is_refused && !(found_no_files && has_one_host_ &&
                                         answer.text.find("Succeeded") == std::string::npos);
    if (answer.status == 200 && parse_json(answer.text, "the answer").at("success") == true) return;
    const Error cause = error_from_answer(kReloadRoute, answer);
    throw is_refused ? cause : failure_to_load(cause, folder);
  }

  Checksums checksums(Deadline deadline) const override {
    const Json answer = admin_.ask_if_there("/weights_checker", {{"action", "checksum"}}, deadline);
    if (!answer.contains("per_engine_checksum")) return {};
    return {{"", dump_json(answer["per_engine_checksum"])}};
  }

  void end(int64_t step, Deadline deadline) override {
    if (owns_pause_ || !session_.expired()) set_label(cat(step), deadline);
    may_have_changed_ = false;
    previous_version_ = cat(step);
    resume(deadline);
  }

  // Not every release of SGLang can roll back a failed load, and none reports reliably that it has.
  std::string recover(Deadline deadline) override {
    if (!waiting_reload_.empty()) return abort_reload(deadline);
    if (may_have_changed_) {
      // Requests that began after the reload have run on a mixture of two versions.
      pause(is_paused_ ? "retract" : "abort", deadline);
      return kServesNothing;
    }
    if (previous_version_ == kIncomplete) return kServesNothing;
    try {
      if (has_labelled_ && !previous_version_.empty()) set_label(previous_version_, deadline);
      resume(deadline);
    } catch (const Error&) {
      return kStaysPaused;
    }
    return kServesAsBefore;
  }

 private:
  bool has_draft() const {
    const std::string drafting = text_at(info_, "/speculative_algorithm");
    return !drafting.empty() && drafting != "NGRAM";
  }

  // A new request can slip in between the drain and the pause. The cache can be flushed only if
  // none has begun, so a flush is the test. Otherwise that request is allowed to finish too.
  void pause_once_idle(Deadline deadline) {
    const bool has_replicas = info_.value("dp_size", Json(1)) != 1;
    while (true) {
      {
        SglangDrain drain(admin_, has_replicas, deadline);
        if (!drain.await_drained(deadline)) throw drain_timed_out("finish its requests in flight");
        owns_pause_ = true;
        admin_.ask("/pause_generation", {{"mode", "in_place"}}, deadline);
      }
      const HttpAnswer flushed =
          http_request(admin_.address, admin_.token, "/flush_cache", Json::object(), deadline);
      if (flushed.status == 200) return;
      if (flushed.status != 400) throw error_from_answer("/flush_cache", flushed);
      resume(deadline);
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
  }

  // If SGLang's workers cannot reach the trainer, they stop serving for half an hour. So broadcasts
  // do not replace a folder unless the user asks for them.
  std::string route_for(const RouteOptions& options, bool is_on_cpu) const {
    const Address& address = http().address;
    const bool can_use_nccl = options.device.is_gpu() && !is_on_cpu;
    if (options.transport == "nccl") {
      if (!can_use_nccl) throw Error("nccl needs both the trainer's model and SGLang on GPUs");
      return "nccl";
    }
    if (is_loopback(numeric_address(address.host))) {
      if (!has_one_host_ || !options.torch.shares_memory(address.port))
        throw Error("SGLang does not share this process's host, user and /dev/shm");
      // A tensor that does not fit crashes SGLang if it comes in shared memory.
      return options.are_tensors_checked ? "shm" : "gloo";
    }
    if (options.can_use_folder)
      throw Error("SGLang must be able to call the trainer for that. If so, give transport='nccl'");
    if (address.is_secure) throw Error("broadcasts are not encrypted");
    return can_use_nccl ? "nccl" : "gloo";
  }

  // Returns whether the update must pause SGLang in the mode "retract".
  bool needs_pause(Deadline deadline) const {
    if (!session_.expired()) return true;
    // A pause in place leaves requests running, and the cache cannot be flushed under those.
    if (is_paused_) return count("num_running_reqs", deadline) > 0;
    // SGLang 1.0 is always paused. An older one drains in its reload, unless requests are kept.
    return !is_before_1_ || in_flight_ == InFlight::kKeep;
  }

  std::string label(Deadline deadline) const { return sglang_label(http(), deadline); }
  void set_label(const std::string& version, Deadline deadline) const {
    admin_.ask("/update_weight_version", {{"new_version", version}, {"abort_all_requests", false}},
               deadline);
  }
  void read_state(Deadline deadline) {
    is_paused_ = is_sglang_paused(http(), deadline);
    if (!may_release_memory_) return;
    // Only this route lists the released memory, as a reason why the process cannot be
    // checkpointed.
    const std::string status =
        http_request(admin_.address, admin_.token, "/checkpoint/status", nullptr, deadline).text;
    lacks_kv_cache_ = status.find("'kv_cache'") != std::string::npos;
  }
  int64_t count(const char* requests, Deadline deadline) const {
    const Json answer = http().ask_if_there("/v1/loads", nullptr, deadline);
    int64_t sum = 0;
    for (const Json& replica : answer.contains("loads") ? answer["loads"] : Json::array())
      sum += replica.value<int64_t>(requests, 0);
    return sum;
  }

  // Throws if requests are in flight that cannot finish. It waits a while first, because a pause
  // in the mode "abort" may still be ending them.
  void require_none_frozen(Deadline deadline) {
    const Deadline latest = after(std::min(seconds_until(deadline) / 2, 30.0));
    while ((is_paused_ || lacks_kv_cache_) &&
           count("num_running_reqs", deadline) + count("num_waiting_reqs", deadline) > 0) {
      if (Clock::now() > latest) {
        throw Error(cat("SGLang ", is_paused_ ? "is paused" : "has released its KV cache",
                        " with requests in flight, which cannot finish on the old version. ",
                        is_paused_ ? "Continue it" : "Resume its memory",
                        " or abort them first, or give in_flight='keep' or 'abort'"));
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      check_interrupt();
      read_state(deadline);
    }
  }

  void pause(const char* mode, Deadline deadline) {
    is_paused_ = owns_pause_ = true;
    admin_.ask("/pause_generation", {{"mode", mode}}, deadline);
    has_labelled_ = true;
    set_label(kIncomplete, deadline);
  }
  void resume(Deadline deadline) {
    if (owns_pause_) admin_.ask("/continue_generation", Json::object(), deadline);
    owns_pause_ = false;
  }

  std::string abort_reload(Deadline deadline) const {
    try {
      http().ask("/get_server_info", nullptr, deadline);  // blocks while the scheduler is loading
    } catch (const Error&) {
      return "The engine does not answer. If it is loading the version, it serves that afterwards.";
    }
    HandoffDir::unlink(waiting_reload_);
    if (label(deadline) != previous_version_)
      return "The engine has loaded the version since, and serves it.";
    return cat(kServesAsBefore, " It holds new requests back until those in flight have ended.");
  }

  EngineApi admin_;
  std::string name_;
  bool is_before_1_;
  bool may_release_memory_;
  bool has_one_host_;
  Json info_;
  std::weak_ptr<BucketSender> session_;  // if it has expired, versions go through a folder
  bool owns_pause_ = false;  // whether the pause is ours to lift; kept from one update to the next

  // The state of the update in progress.
  InFlight in_flight_ = InFlight::kFinish;
  std::string previous_version_;  // the weight version before this update
  bool is_paused_ = false;
  bool lacks_kv_cache_ = false;
  bool has_labelled_ = false;      // as incomplete
  bool may_have_changed_ = false;  // whether this update may have changed the weights
  Path waiting_reload_;  // the folder of a reload that has had no answer, and may not have begun
};

}  // namespace

ServerState sglang_state(const EngineApi& http, Deadline deadline) {
  return {sglang_label(http, deadline), is_sglang_paused(http, deadline)};
}

std::unique_ptr<Server> sglang_server(const EngineApi& http, const EngineIdentity& identity) {
  if (minor_release(identity.release).value_or(5) < 5)
    throw Error(cat("it is SGLang ", identity.release, ", and 0.5 is the oldest that works"));
  if (identity.info.value("dcp_replicate_q_proj", Json()) == true)
    throw Error("with --dcp-replicate-q-proj, SGLang copies some weights only as it starts");
  if (identity.release.starts_with("0.") && has_memory_saver(identity.info)) {
    throw Error(cat("SGLang ", identity.release,
                    " does not tell whether it has released its weights' memory, and a reload into "
                    "that would crash it. Use SGLang 1.0, or start it without "
                    "--enable-memory-saver"));
  }
  return std::make_unique<Sglang>(http, identity);
}

}  // namespace weightsync::trainer_side::stock
