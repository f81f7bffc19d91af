// The interface to one stock engine: a vLLM or SGLang server with nothing of ours installed.
#pragma once

#include <functional>
#include <map>

#include "sync/base/file.h"
#include "sync/engines/engine_api.h"
#include "trainer_side/gathered/stock/bucket_sender.h"

namespace weightsync::trainer_side::stock {

/// What a server reports about its model.
struct ServedModel {
  /// `model`, `tokenizer` and `config_source` are folders, or names on the Hugging Face Hub.
  std::string model;
  std::string tokenizer;
  std::string revision;
  std::optional<DType> dtype;
  std::optional<bool> is_quantised;
  std::string config_source;  // set if the config does not come from `model`
  /// Applies the server's overrides to a checkpoint's config. Returns null if they are not known.
  std::function<Json(const Json&)> with_overrides;
};

/// An engine's own checksums of its weights, by its own keys, which may end in a checkpoint's
/// tensor name. Empty if the engine has no route for them.
using Checksums = std::map<std::string, std::string>;

/// In place of an alignment that is not known: each tensor has a broadcast of its own.
constexpr int64_t kUnpacked = 0;

/// An update is `begin`, then `load` or a BucketSender's calls, then `end`. If any of them fails,
/// `recover` follows.
class Server {
 public:
  Server(EngineApi http, ServedModel served) : http_(std::move(http)), served_(std::move(served)) {}
  virtual ~Server() = default;
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;

  const EngineApi& http() const { return http_; }
  const ServedModel& served() const { return served_; }

  /// Throws the reason if no trainer could broadcast to the server.
  virtual void require_takes_broadcasts() const = 0;
  /// Returns the way to send versions with no folder, or throws the reason why there is none.
  virtual DirectRoute direct_route(const RouteOptions& options) = 0;
  virtual void require_loads_folders() const {}
  /// Throws if a reload would change the model's name. `link` is the path through which each
  /// version is offered, or empty if that path is temporary.
  virtual void require_keeps_its_name(const Path& /*link*/) const {}

  /// Brings back released weight memory. Reading or loading released weights would crash the
  /// server.
  virtual void wake_weights(Deadline deadline) = 0;
  virtual void begin(InFlight in_flight, Deadline deadline) = 0;
  /// Whether it is `load`, and not `begin`, that waits for the requests in flight.
  virtual bool drains_in_load() const { return false; }
  /// Called once a BucketSender has started, before its first bucket.
  virtual void note_sending() {}
  virtual void load(const Path& folder, int64_t step, Deadline deadline) = 0;
  virtual Checksums checksums(Deadline deadline) const = 0;
  virtual void end(int64_t step, Deadline deadline) = 0;
  /// Leaves the server serving either the previous version or nothing. Returns a sentence that says
  /// which.
  virtual std::string recover(Deadline deadline) = 0;

 private:
  EngineApi http_;
  ServedModel served_;
};

constexpr const char* kServesAsBefore = "The engine serves what it did before.";
constexpr const char* kServesNothing =
    "The engine may hold a mixture, so it stays paused until the next version repairs it.";
constexpr const char* kStaysPaused =
    "The engine could not be resumed, so it stays paused until the next version.";

/// The weight version of an engine during an update. It also tells a later trainer that the pause
/// is not the user's.
constexpr const char* kIncomplete = "weightsync-incomplete";

/// Adds the likeliest remedy to an engine's error about loading a folder.
Error failure_to_load(const Error& cause, const Path& folder);

/// What a server tells any caller who may send it requests.
struct ServerState {
  std::string label;  // its weight version
  bool is_paused = false;
};
ServerState vllm_state(const EngineApi& http, Deadline deadline);
ServerState sglang_state(const EngineApi& http, Deadline deadline);

/// Calls `vllm_server` or `sglang_server`, according to `identity`.
std::unique_ptr<Server> server_for(const EngineApi& http, const EngineIdentity& identity);
/// Both functions throw for a release that lacks what an update needs.
std::unique_ptr<Server> vllm_server(const EngineApi& http, const EngineIdentity& identity);
std::unique_ptr<Server> sglang_server(const EngineApi& http, const EngineIdentity& identity);

/// Parses torch's name for fp32, bf16 or fp16, with or without "torch.".
std::optional<DType> dtype_from_torch(const std::string& name);
std::string torch_name_of(DType dtype);

}  // namespace weightsync::trainer_side::stock
