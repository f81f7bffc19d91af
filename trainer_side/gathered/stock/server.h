// One vLLM or SGLang server that has nothing of ours installed.
#pragma once

#include <functional>
#include <map>

#include "sync/base/file.h"
#include "sync/engines/engine_api.h"
#include "sync/tensor/manifest.h"

namespace weightsync::trainer_side::stock {

/// What a server says of its model.
struct ServedModel {
  /// These two are folders, or names on the Hugging Face Hub.
  std::string model;
  std::string tokenizer;
  std::string revision;
  std::optional<DType> dtype;
  std::optional<bool> is_quantised;
  std::string config_source;  // likewise, if its config is not the model's
  /// Makes the config that it runs with from its checkpoint's. Gives null if that is not known.
  std::function<Json(const Json&)> with_overrides;
};

/// By the engine's names, which may end in a checkpoint's. Empty if it has no such route.
using Checksums = std::map<std::string, std::string>;

/// A round is `begin`, a load, and `end`. If any of them fails, `recover` follows.
class Server {
 public:
  Server(EngineApi http, ServedModel served) : http_(std::move(http)), served_(std::move(served)) {}
  virtual ~Server() = default;
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;

  const EngineApi& http() const { return http_; }
  const ServedModel& served() const { return served_; }

  /// What each tensor's offset in a packed broadcast is a multiple of. Throws why it takes none.
  virtual int64_t packing() const = 0;
  /// Throws if NCCL would refuse to join it with a trainer on that GPU.
  virtual void require_nccl_fits(int /*device*/) const {}
  virtual void require_loads_folders() const {}
  /// `link` is the path at which each version is offered. It is empty if that is temporary.
  virtual void require_keeps_its_name(const Path& /*link*/) const {}

  /// Reading or loading weights whose memory has been released would end the server.
  virtual void wake_weights(Deadline deadline) = 0;
  virtual void begin(InFlight in_flight, Deadline deadline) = 0;
  virtual void load(const Path& folder, int64_t step, Deadline deadline) = 0;
  virtual Checksums checksums(Deadline deadline) const = 0;
  virtual void end(int64_t step, Deadline deadline) = 0;
  /// Leaves it serving what it did before, or else serving nothing. Says which, as a sentence.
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

/// As an engine's version, this also tells a later trainer that the pause is not the user's.
constexpr const char* kIncomplete = "weightsync-incomplete";

/// Adds the likeliest remedy to an engine's complaint about a folder.
Error failure_to_load(const Error& cause, const Path& folder);
/// Of this process's environment. Empty if it is not set.
std::string variable(const char* name);

/// For whichever it is.
std::unique_ptr<Server> server_for(const EngineApi& http, const EngineIdentity& identity);
/// These two refuse a release that lacks what a round needs.
std::unique_ptr<Server> vllm_server(const EngineApi& http, const EngineIdentity& identity);
std::unique_ptr<Server> sglang_server(const EngineApi& http, const EngineIdentity& identity);

/// From torch's name, with or without "torch.".
std::optional<DType> dtype_from_torch(const std::string& name);
std::string torch_name_of(DType dtype);

}  // namespace weightsync::trainer_side::stock
