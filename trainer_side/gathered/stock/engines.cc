#include "trainer_side/gathered/stock/engines.h"

#include "sync/base/in_parallel.h"
#include "sync/collective/deferred_error.h"
#include "sync/net/socket.h"
#include "trainer_side/report/update.h"

namespace weightsync::trainer_side::stock {
namespace {

void for_engine(const std::string& name, const std::function<void()>& step) {
  try {
    step();
  } catch (const std::exception& cause) {
    throw restated(cause, name + ": ", Error::kEngine);
  }
}

// Counts a tied tensor under each of its names.
int64_t largest_bucket(const TensorStream& tensor_stream) {
  int64_t largest = 0;
  size_t next = 0;
  for (const size_t end : tensor_stream.ends()) {
    int64_t bytes = 0;
    for (; next < end; ++next) {
      const TensorInfo& info = tensor_stream.manifest()[next];
      bytes += info.bytes() * std::ssize(info.names);
    }
    largest = std::max(largest, bytes);
  }
  return largest;
}

void sample(Samples& samples, const NamedTensor& tensor, const std::shared_ptr<Memory>& memory) {
  constexpr size_t kMaxSamples = 16;
  if (samples.size() == kMaxSamples || !is_worth_sampling(tensor.info)) return;
  SnapshotReader reader;
  const SnapshotReader::Reading reading(reader);
  std::vector<std::byte> bytes;
  reader.read({.memory = memory}, tensor.data - memory->data(), tensor.info.bytes(), gpu::soon(),
              [&](std::span<const std::byte> part) {
                bytes.insert(bytes.end(), part.begin(), part.end());
              });
  add_sample(samples, tensor.info, bytes);
}

}  // namespace

StockEngines::StockEngines(std::string transport, InFlight in_flight, const Path& checkpoints,
                           TorchRoutes torch)
    : transport_(std::move(transport)),
      in_flight_(in_flight),
      handoff_dir_(checkpoints.empty() ? Path() : checkpoints / ".serving"),
      torch_(std::move(torch)) {}

void StockEngines::add(const EngineApi& http, const EngineIdentity& identity) {
  std::unique_ptr<Server> server = server_for(http, identity);
  CompatibilityCheck compatibility(server->served());
  engines_.push_back({std::move(server), std::move(compatibility)});
}

std::optional<DType> StockEngines::dtype() const {
  const StockEngine* first = nullptr;
  for (const StockEngine& engine : engines_) {
    if (!engine.compatibility.dtype()) continue;
    if (first == nullptr) first = &engine;
    if (engine.compatibility.dtype() == first->compatibility.dtype()) continue;
    throw Error(Error::kMismatch,
                cat(engine.name(), ": it computes in another dtype than ", first->name(),
                    ". A publisher sends each tensor in one dtype"));
  }
  return first == nullptr ? std::nullopt : first->compatibility.dtype();
}

std::set<std::string> StockEngines::in_fp32() const {
  std::set<std::string> names;
  for (const StockEngine& engine : engines_) names.merge(engine.compatibility.in_fp32());
  return names;
}

void StockEngines::check(const VersionSchema& schema, Device device) const {
  for (const StockEngine& engine : engines_) {
    for_engine(engine.name(), [&] {
      engine.compatibility.require(schema.manifest);
      engine.compatibility.require_config(schema.config);
      choose_route(engine, device, [](const DirectRoute& /*route*/) {});
    });
  }
}

StockEngines::Route StockEngines::choose_route(
    const StockEngine& engine, Device device,
    const std::function<void(const DirectRoute&)>& connect) const {
  std::string why;
  try {
    if (transport_ == "folder") throw Error("the transport is folder");
    const bool can_use_folder = !failure_of([&] { require_takes_folder(*engine.server, ""); });
    const DirectRoute route = engine.server->direct_route(
        {transport_, device, can_use_folder, engine.compatibility.knows_tensors(), torch_});
    connect(route);
    return {route.name};
  } catch (const NcclStuck&) {
    throw;
  } catch (const Error& error) {
    if (transport_ == "nccl") throw;
    why = error.what();
  }
  require_takes_folder(*engine.server, why);
  return {"folder", why};
}

void StockEngines::require_takes_folder(const Server& server,
                                        const std::string& why_not_direct) const {
  server.require_loads_folders();
  server.require_keeps_its_name(handoff_dir_.lasting_link());
  if (handoff_dir_.is_temporary() && !is_loopback(numeric_address(server.http().address.host))) {
    throw Error(cat("it can only load a folder, as ", why_not_direct,
                    ". Give as checkpoints= one that it reads under the same path"));
  }
}

void StockEngines::find_route(StockEngine& engine, const TensorStream& tensor_stream,
                              Deadline deadline) const {
  if (engine.sender || engine.route.is_folder()) return;
  engine.route = choose_route(engine, tensor_stream.device(), [&](const DirectRoute& route) {
    engine.sender = route.connect(largest_bucket(tensor_stream), deadline);
  });
}

// Only checks the routes. A vLLM that joined our communicator now would leave that of a trainer
// that is still running, so it joins only when the first version is sent.
void StockEngines::connect(const std::string& /*incarnation*/, Device device,
                           Deadline /*deadline*/) {
  for (StockEngine& engine : engines_) {
    for_engine(engine.name(), [&] {
      engine.route = choose_route(engine, device, [](const DirectRoute& /*route*/) {});
    });
  }
}

void StockEngines::while_it_answers(const StockEngine& engine, double seconds,
                                    const std::function<void(Deadline)>& step) const {
  const auto answered = std::make_shared<LastProgress>();
  const Deadline deadline = after(timeouts_.stall).renewed_by(answered).capped_at(after(seconds));
  const EngineApi& http = engine.server->http();
  Task work = spawn([&] { step(deadline); });
  while (!join(work, after(renewal_interval(timeouts_.stall)))) {
    // vLLM and SGLang answer this without their schedulers.
    if (failure_of(
            [&] { http_request(http.address, http.token, "/v1/models", nullptr, deadline); }))
      continue;
    answered->note();
    progress_->note();
  }
  work.get();
  progress_->note();
}

void StockEngines::begin(StockEngine& engine, Deadline deadline) const {
  engine.server->wake_weights(deadline);
  engine.has_begun = true;
  const bool drains = in_flight_ == InFlight::kFinish && !engine.server->drains_in_load();
  while_it_answers(engine, drains ? timeouts_.drain : timeouts_.stall,
                   [&](Deadline by) { engine.server->begin(in_flight_, by); });
  engine.paused = Clock::now();
}

// As in a checkpoint, a tied tensor is sent only under its first name, unless an engine keeps the
// other name untied.
std::vector<NamedTensor> StockEngines::named(const TensorStream& tensor_stream, size_t first,
                                             const std::vector<TensorView>& views) const {
  std::vector<NamedTensor> tensors;
  for (size_t i = 0; i < views.size(); ++i) {
    const TensorInfo& info = tensor_stream.manifest()[first + i];
    for (const std::string& name : info.names) {
      const auto needs_it = [&](const StockEngine& engine) {
        return engine.compatibility.has_untied(name);
      };
      if (name == info.name() || std::ranges::any_of(engines_, needs_it))
        tensors.push_back({{{name}, info.shape, info.dtype}, views[i].data});
    }
  }
  return tensors;
}

Path StockEngines::transfer(const std::vector<StockEngine*>& engines, TensorStream& tensor_stream,
                            Deadline deadline) {
  const auto any = [&](const auto& is_so) { return std::ranges::any_of(engines, is_so); };
  const bool writes_folder =
      any([](const StockEngine* each) { return !each->failure && !each->sender; });
  const bool samples = any([](const StockEngine* each) { return each->checksum_check.is_due(); });
  if (writes_folder) handoff_dir_.begin();
  samples_.clear();
  bytes_ = 0;
  size_t first = 0;
  for (const size_t end : tensor_stream.ends()) {
    if (!any([](const StockEngine* each) { return !each->failure; })) return {};
    const std::vector<NamedTensor> tensors =
        named(tensor_stream, std::exchange(first, end), tensor_stream.next());
    for (const NamedTensor& tensor : tensors) {
      bytes_ += tensor.info.bytes();
      if (samples) sample(samples_, tensor, tensor_stream.memory());
    }
    if (writes_folder) handoff_dir_.add(tensors, tensor_stream.memory());
    for (StockEngine* engine : engines) {
      if (!engine->sender) continue;
      attempt(engine->failure, [&] { engine->sender->send(tensors, wire_, deadline); });
    }
    progress_->note();
  }
  return writes_folder ? handoff_dir_.finish() : Path();
}

void StockEngines::end(StockEngine& engine, const Version& version, const Path& folder,
                       Deadline deadline) const {
  if (engine.sender) {
    engine.sender->finish(deadline);
  } else {
    begin(engine, deadline);
    const double seconds = timeouts_.stall + seconds_to_load(bytes_) +
                           (engine.server->drains_in_load() ? timeouts_.drain : 0);
    while_it_answers(engine, seconds,
                     [&](Deadline by) { engine.server->load(folder, version.step, by); });
  }
  engine.checksum_check.after(*engine.server, version.digest, samples_, deadline);
  engine.server->end(version.step, deadline);
  engine.folder = engine.sender ? Path() : folder;
  engine.version_id = version.id();
  engine.report = route_to(engine, bytes_);
  engine.report.pause_seconds = seconds_since(engine.paused);
}

EngineReport StockEngines::route_to(const StockEngine& engine, int64_t bytes) const {
  EngineReport report{engine.name(), engine.route.name, bytes};
  if (engine.route.is_folder() && transport_ != "folder")
    report.notes.push_back("nccl was passed over: " + engine.route.why_not_direct);
  return report;
}

std::vector<EngineReport> StockEngines::routes(const VersionSchema& schema, int64_t bytes) const {
  std::vector<EngineReport> all;
  all.reserve(engines_.size());
  for (const StockEngine& engine : engines_) {
    all.push_back(route_to(engine, bytes));
    const std::string note = not_compared(schema.config, engine.compatibility.config());
    if (!note.empty()) all.back().notes.push_back(note);
  }
  return all;
}

Error StockEngines::recover(StockEngine& engine, Deadline deadline) {
  engine.sender.reset();
  std::string state = kServesAsBefore;
  try {
    if (engine.has_begun) state = engine.server->recover(deadline);
  } catch (const std::exception&) {
    state = kServesNothing;
  }
  engine.serves_nothing = state == kServesNothing;
  try {
    std::rethrow_exception(engine.failure);
  } catch (const std::exception& cause) {
    return {restated(cause, "", Error::kEngine).kind(),
            cat(engine.name(), ": ", cause.what(), ". ", state)};
  }
}

std::vector<StockEngines::StockEngine*> StockEngines::begin_pass(const Version& version,
                                                                 const TensorStream& tensor_stream,
                                                                 Deadline deadline) {
  std::vector<StockEngine*> chosen;
  bool has_direct = false;
  for (StockEngine& engine : engines_) {
    if (std::exchange(engine.tried_id, version.id()) != version.id()) {
      engine.passes = 0;
      engine.last_error.reset();
    }
    if (!engine.wants_pass()) continue;
    if (!engine.route.is_folder() && std::exchange(has_direct, true)) continue;
    chosen.push_back(&engine);
    ++engine.passes;
    engine.has_begun = false;
    engine.failure = nullptr;
    attempt(engine.failure, [&] { find_route(engine, tensor_stream, deadline); });
  }
  return chosen;
}

// The steps, for the engines of this pass:
//   1. Choose a direct route or a folder, and run the checks that need the digests or the
//   checksums.
//   2. Pause the engines that have a direct route.
//   3. Gather each bucket, and send it or write it to the folder.
//   4. Pause the other engines and have them load the folder. Verify and resume all engines.
//   5. Recover each engine that has failed. After the last pass, throw all errors together.
std::vector<EngineReport> StockEngines::take(const Version& version, TensorStream& tensor_stream,
                                             Timeouts timeouts) {
  timeouts_ = timeouts;
  const Deadline deadline = after(timeouts.stall).renewed_by(progress_);
  const std::vector<StockEngine*> behind = begin_pass(version, tensor_stream, deadline);
  const auto on_each = [&](const std::function<void(StockEngine&)>& step) {
    in_parallel(behind.size(),
                [&](size_t i) { attempt(behind[i]->failure, [&] { step(*behind[i]); }); });
  };
  on_each([&](StockEngine& engine) {
    engine.compatibility.require_equal_tied(tensor_stream.manifest(), tensor_stream.digests());
    if (engine.checksum_check.is_due()) engine.server->wake_weights(deadline);
    engine.checksum_check.before(*engine.server, deadline);
    engine.compatibility.require_as_deep(tensor_stream.manifest(), engine.checksum_check.found());
    if (!engine.sender) return;
    begin(engine, deadline);
    engine.sender->start(deadline);
    engine.server->note_sending();
  });
  Path folder;
  std::exception_ptr gather_failure;
  attempt(gather_failure, [&] { folder = transfer(behind, tensor_stream, deadline); });
  on_each([&](StockEngine& engine) {
    if (gather_failure) std::rethrow_exception(gather_failure);
    end(engine, version, folder, deadline);
  });

  // After a timeout, the recovery must fit in the grace period that the other ranks still wait.
  const Deadline recovered_by = std::max(deadline, after(kGraceSeconds - kReplySeconds));
  for (StockEngine* engine : behind) {
    engine->last_error =
        engine->failure ? std::optional(recover(*engine, recovered_by)) : std::nullopt;
  }
  std::optional<Error> failures;
  std::vector<EngineReport> reports;
  std::vector<Path> folders;
  for (const StockEngine& engine : engines_) {
    failures = joined(failures, engine.last_error);
    reports.push_back(engine.report);
    folders.push_back(engine.folder);
  }
  handoff_dir_.keep_only(folders);
  wants_another_pass_ = std::ranges::any_of(engines_, &StockEngine::wants_pass);
  if (wants_another_pass_) return {};
  if (failures) throw Error(*failures);
  return reports;
}

}  // namespace weightsync::trainer_side::stock
