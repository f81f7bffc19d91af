#include "trainer_side/gathered/stock/engines.h"

#include "sync/base/in_parallel.h"
#include "sync/transport/transport.h"
#include "trainer_side/collective/deferred_error.h"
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

void sample(Samples& samples, const NamedTensor& tensor, const std::shared_ptr<Memory>& memory) {
  constexpr size_t kMost = 16;
  if (samples.size() == kMost || !is_worth_sampling(tensor.info)) return;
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

StockEngines::StockEngines(std::string transport, InFlight in_flight, const Path& checkpoints)
    : transport_(std::move(transport)),
      in_flight_(in_flight),
      handoff_dir_(checkpoints.empty() ? Path() : checkpoints / ".serving") {}

void StockEngines::add(const EngineApi& http, const EngineIdentity& identity) {
  std::unique_ptr<Server> server = server_for(http, identity);
  CompatibilityCheck fit(server->served());
  members_.push_back({std::move(server), std::move(fit)});
}

std::optional<DType> StockEngines::dtype() const {
  const Member* first = nullptr;
  for (const Member& member : members_) {
    if (!member.fit.dtype()) continue;
    if (first == nullptr) first = &member;
    if (member.fit.dtype() == first->fit.dtype()) continue;
    throw Error(Error::kMismatch,
                cat(member.name(), ": it computes in another dtype than ", first->name(),
                    ". A publisher sends each tensor in one dtype"));
  }
  return first == nullptr ? std::nullopt : first->fit.dtype();
}

std::set<std::string> StockEngines::in_fp32() const {
  std::set<std::string> names;
  for (const Member& member : members_) names.merge(member.fit.in_fp32());
  return names;
}

void StockEngines::check(const VersionSchema& schema, Device device) const {
  for (const Member& member : members_) {
    for_engine(member.name(), [&] {
      member.fit.require(schema.manifest);
      member.fit.require_config(schema.config);
      try_nccl(member, device, [](int64_t /*alignment*/) {});
    });
  }
}

std::string StockEngines::try_nccl(const Member& member, Device device,
                                   const std::function<void(int64_t)>& connect) const {
  std::string why;
  try {
    if (transport_ == "folder") throw Error("the transport is folder");
    const int64_t alignment = member.server->packing();
    if (!device.is_gpu()) throw Error("the trainer's model is on the CPU");
    if (member.server->http().address.is_secure && transport_ != "nccl")
      throw Error(kNcclDoesNotEncrypt);
    member.server->require_nccl_fits(device.index);
    connect(alignment);
    return "";
  } catch (const NcclStuck&) {
    throw;
  } catch (const Error& error) {
    if (transport_ == "nccl") throw;
    why = error.what();
  }
  member.server->require_loads_folders();
  member.server->require_keeps_its_name(handoff_dir_.lasting_link());
  if (handoff_dir_.is_temporary() &&
      !is_loopback(numeric_address(member.server->http().address.host))) {
    throw Error(cat("it can only load a folder, as ", why,
                    ". Give as checkpoints= one that it reads under the same path"));
  }
  return why;
}

void StockEngines::find_route(Member& member, Device device, Deadline deadline) const {
  if (member.broadcaster || !member.why_a_folder.empty()) return;
  member.why_a_folder = try_nccl(member, device, [&](int64_t alignment) {
    member.broadcaster =
        std::make_unique<NcclBroadcaster>(member.server->http(), device.index, alignment, deadline);
  });
}

// A vLLM that joined our communicator now would leave the live trainer's. So it joins only for the
// first version.
void StockEngines::connect(const std::string& /*incarnation*/, Device device,
                           Deadline /*deadline*/) {
  for (Member& member : members_) {
    for_engine(member.name(), [&] {
      member.why_a_folder = try_nccl(member, device, [](int64_t /*alignment*/) {});
    });
  }
}

void StockEngines::begin(Member& member, Deadline deadline) const {
  member.server->wake_weights(deadline);
  member.has_begun = true;
  member.server->begin(in_flight_, deadline);
  member.paused = Clock::now();
}

// As in a checkpoint, a tied tensor comes under its first name alone.
std::vector<NamedTensor> StockEngines::named(const TensorStream& tensor_stream, size_t first,
                                             const std::vector<TensorView>& views) const {
  std::vector<NamedTensor> tensors;
  for (size_t i = 0; i < views.size(); ++i) {
    const TensorInfo& info = tensor_stream.manifest()[first + i];
    for (const std::string& name : info.names) {
      const auto needs_it = [&](const Member& member) { return member.fit.has_untied(name); };
      if (name == info.name() || std::ranges::any_of(members_, needs_it))
        tensors.push_back({{{name}, info.shape, info.dtype}, views[i].data});
    }
  }
  return tensors;
}

Path StockEngines::hand_over(const std::vector<Member*>& members, TensorStream& tensor_stream,
                             Deadline deadline) {
  const auto any = [&](const auto& is_so) { return std::ranges::any_of(members, is_so); };
  const bool drops = any([](const Member* each) { return !each->failure && !each->broadcaster; });
  const bool samples = any([](const Member* each) { return each->checksum_check.is_due(); });
  if (drops) handoff_dir_.begin();
  samples_.clear();
  bytes_ = 0;
  size_t first = 0;
  for (const size_t end : tensor_stream.ends()) {
    if (!any([](const Member* each) { return !each->failure; })) return {};
    const std::vector<NamedTensor> tensors =
        named(tensor_stream, std::exchange(first, end), tensor_stream.next());
    for (const NamedTensor& tensor : tensors) {
      bytes_ += tensor.info.bytes();
      if (samples) sample(samples_, tensor, tensor_stream.memory());
    }
    if (drops) handoff_dir_.add(tensors, tensor_stream.memory());
    for (Member* member : members) {
      if (!member->broadcaster) continue;
      attempt(member->failure, [&] { member->broadcaster->send(tensors, wire_, deadline); });
    }
  }
  return drops ? handoff_dir_.finish() : Path();
}

void StockEngines::end(Member& member, const Version& version, const Path& folder,
                       Deadline deadline) const {
  if (member.broadcaster) {
    member.broadcaster->finish(deadline);
  } else {
    begin(member, deadline);
    member.server->load(folder, version.step, deadline);
  }
  member.checksum_check.after(*member.server, version.digest, samples_, deadline);
  member.server->end(version.step, deadline);
  member.folder = member.broadcaster ? Path() : folder;
  member.version_id = version.id();
  member.report = route_to(member, bytes_);
  member.report.pause_seconds = seconds_since(member.paused);
}

EngineReport StockEngines::route_to(const Member& member, int64_t bytes) const {
  const bool takes_folder = !member.why_a_folder.empty();
  EngineReport report{member.name(), takes_folder ? "folder" : "nccl", bytes};
  if (takes_folder && transport_ != "folder")
    report.notes.push_back("nccl was passed over: " + member.why_a_folder);
  return report;
}

std::vector<EngineReport> StockEngines::routes(const VersionSchema& schema, int64_t bytes) const {
  std::vector<EngineReport> all;
  all.reserve(members_.size());
  for (const Member& member : members_) {
    all.push_back(route_to(member, bytes));
    const std::string note = not_compared(schema.config, member.fit.config());
    if (!note.empty()) all.back().notes.push_back(note);
  }
  return all;
}

Error StockEngines::recover(Member& member, Deadline deadline) {
  member.broadcaster.reset();
  std::string state = kServesAsBefore;
  try {
    if (member.has_begun) state = member.server->recover(deadline);
  } catch (const std::exception&) {
    state = kServesNothing;
  }
  wants_repair_ |= state == kServesNothing;
  try {
    std::rethrow_exception(member.failure);
  } catch (const std::exception& cause) {
    return {restated(cause, "", Error::kEngine).kind(),
            cat(member.name(), ": ", cause.what(), ". ", state)};
  }
}

std::vector<EngineReport> StockEngines::take(const Version& version, TensorStream& tensor_stream,
                                             Deadline deadline) {
  wants_repair_ = false;
  std::vector<Member*> behind;
  for (Member& member : members_) {
    if (member.version_id == version.id()) continue;
    behind.push_back(&member);
    member.has_begun = false;
    member.failure = nullptr;
    attempt(member.failure, [&] { find_route(member, tensor_stream.device(), deadline); });
  }
  const auto on_each = [&](const std::function<void(Member&)>& step) {
    in_parallel(behind.size(),
                [&](size_t i) { attempt(behind[i]->failure, [&] { step(*behind[i]); }); });
  };
  on_each([&](Member& member) {
    member.fit.require_equal_tied(tensor_stream.manifest(), tensor_stream.digests());
    if (member.checksum_check.is_due()) member.server->wake_weights(deadline);
    member.checksum_check.before(*member.server, deadline);
    member.fit.require_as_deep(tensor_stream.manifest(), member.checksum_check.found());
    if (!member.broadcaster) return;
    begin(member, deadline);
    member.broadcaster->start(deadline);
  });
  Path folder;
  std::exception_ptr unfed;
  attempt(unfed, [&] { folder = hand_over(behind, tensor_stream, deadline); });
  on_each([&](Member& member) {
    if (unfed) std::rethrow_exception(unfed);
    end(member, version, folder, deadline);
  });

  // After a timeout, that is within the time that the other ranks still wait.
  const Deadline recovered_by = std::max(deadline, after(4));
  std::optional<Error> failures;
  std::vector<EngineReport> reports;
  std::vector<Path> folders;
  for (Member& member : members_) {
    if (member.version_id != version.id())
      failures = joined(failures, recover(member, recovered_by));
    reports.push_back(member.report);
    folders.push_back(member.folder);
  }
  handoff_dir_.keep_only(folders);
  if (failures) throw Error(*failures);
  return reports;
}

}  // namespace weightsync::trainer_side::stock
