#include "server_side/follow/store_update.h"

#include "sync/base/log.h"
#include "sync/delivery/payload.h"

namespace weightsync::server_side {
namespace {

constexpr double kLongestAnchorPause = 600;  // seconds

std::string served_digest_in(const Json& status) {
  if (status.at("version_id").is_null() || status.at("state") == "broken") return "";
  return Version::from_id(status["version_id"]).digest;
}

}  // namespace

StoreUpdater::StoreUpdater(std::shared_ptr<const Store> store,
                           std::shared_ptr<Coordinator> coordinator, double timeout)
    : store_(std::move(store)),
      coordinator_(std::move(coordinator)),
      control_([this](const std::string& call, const Json& body, Deadline /*deadline*/) {
        return coordinator_->control(call, body);
      }),
      timeout_(timeout) {
  link_.engine.control = control_;
}

void StoreUpdater::plan_for_anchor(const std::string& anchor) {
  if (plan_ && plan_->anchor == anchor) return;
  Plan plan{anchor, store_->index_of(anchor)};
  SlotsAnswer slots = ask(control_, calls::kSlots, {}, after(timeout_));
  plan.engine = engine_in(slots, "the engine");
  try {
    plan_for(plan.index->tensors, std::array{&plan.engine});
  } catch (const EngineMismatch& error) {
    const bool is_of_dtypes =
        std::string_view(error.what()).find("but the version has it in") != std::string_view::npos;
    throw Error(error.kind(),
                cat(error.what(), is_of_dtypes ? ". Give the Publisher the engine's dtype" : ""));
  }
  plan_ = std::move(plan);
}

void StoreUpdater::while_progressing(const std::function<void(Deadline)>& call) {
  const std::vector<EngineLink*> links{&link_};
  LinkDeadlines deadlines(links, timeout_, false, nullptr);
  const auto step = [&](EngineLink& link, size_t /*i*/) { call(deadlines.of(link)); };
  if (const auto failure = deadlines.run(socket_group_, links, step).failures.front())
    std::rethrow_exception(failure);
}

UpdateRequest StoreUpdater::request_for(const VersionRecord& record) const {
  return {.session = link_.session,
          .version = record.version,
          .in_flight = record.in_flight,
          .drain_timeout = record.drain_timeout};
}

bool StoreUpdater::stage(const VersionRecord& record, const Credentials& credentials,
                         StoreReadRequest read) {
  const PlannedEngine& engine = plan_->engine;
  const NameMatch& match = engine.match;
  StageRequest request{.adapter = engine.declared ? plan_->index->adapter : Json()};
  for (size_t i = 0; i < match.sources.size(); ++i) {
    const size_t source = match.sources[i];
    request.digests.push_back(source == NameMatch::kNone ? Digest() : record.digests[source]);
    read.sources.push_back(match.kept[i] ? StoreReadRequest::kNoSource
                                         : static_cast<int64_t>(source));
  }
  if (!read.reads_anchor) {
    const int64_t bytes = total_bytes(read.deltas);
    request.delta = {bytes, is_compact_delta(bytes, total_bytes(plan_->index->tensors.manifest))};
  }
  const OpenAnswer opened =
      coordinator_->open_on_store(open_request_for(engine, credentials, 1), read, after(timeout_));
  if (!opened.refusal.empty()) throw Error(opened.refusal);
  link_.session = {opened.session, credentials.incarnation};
  ask(control_, calls::kAttach, link_.session, after(timeout_));
  request.update = request_for(record);
  bool is_staged = false;
  while_progressing([&](Deadline deadline) {
    is_staged = ask(control_, calls::kStage, request, deadline).empty();
  });
  return is_staged;
}

void StoreUpdater::stage_from_anchor(const VersionRecord& record, const Credentials& credentials) {
  if (failed_anchor_ && failed_anchor_->key == record.anchor &&
      Clock::now() < failed_anchor_->until) {
    throw Error(failed_anchor_->cause);
  }
  const Clock::time_point start = Clock::now();
  const std::span<const StoredDelta> deltas = record.deltas_after_anchor();
  try {
    stage(record, credentials, {record.anchor, true, {deltas.begin(), deltas.end()}});
  } catch (const Error& error) {
    const bool is_damaged =
        std::string_view(error.what()).find("the trainer's digest") != std::string_view::npos;
    const Error cause = restated(error, is_damaged ? cat(store_->shown(), "/", kAnchorsFolder, "/",
                                                         record.anchor, " is damaged: ")
                                                   : "");
    failed_anchor_ = {record.anchor,
                      after(std::min(10 * seconds_since(start), kLongestAnchorPause)), cause};
    throw Error(cause);
  }
}

void StoreUpdater::update(const VersionRecord& record, const Json& status, bool only_holds) {
  plan_for_anchor(record.anchor);
  const VersionTensors& tensors = plan_->index->tensors;
  if (record.digests.size() != tensors.manifest.size() ||
      tensors.digest_of(record.digests) != record.version.digest) {
    throw Error(Error::kStore, "its record does not fit its anchor");
  }
  plan_->engine.match.require_equal_tied(tensors.manifest, record.digests);
  Credentials credentials{
      .incarnation = record.version.incarnation, .kind = SessionKind::kPush, .sender = sender_};
  if (only_holds) {
    credentials = {.kind = SessionKind::kCatchUp,
                   .order = status.at("order").get<VersionOrder>(),
                   .sender = sender_};
  }
  bool is_staged = false;
  if (const auto deltas = record.deltas_from(served_digest_in(status)); deltas && !wants_full_) {
    // The anchor is tried whatever has failed, as pruning may have removed the oldest deltas.
    const std::optional<Error> failure = failure_of([&] {
      is_staged =
          stage(record, credentials, {record.anchor, false, {deltas->begin(), deltas->end()}});
    });
    const bool has_another_way = std::ssize(*deltas) > std::ssize(record.deltas_after_anchor());
    if (failure && !has_another_way) throw Error(*failure);
  }
  if (!is_staged) stage_from_anchor(record, credentials);
  while_progressing([&](Deadline deadline) {
    wants_full_ = ask(control_, calls::kCommit, request_for(record), deadline).wants_full;
  });
}

bool StoreUpdater::roll_back_to(const VersionRecord& record, const Json& status) {
  const Json& previous = status.at("previous");
  if (previous.is_null() || previous.at("held") != true ||
      previous.at("version_id") != record.version.id()) {
    return false;
  }
  return !failure_of([&] {
    ask(control_, calls::kRollback, {.version_id = record.version.id()},
        after(timeout_ + record.drain_timeout));
  });
}

}  // namespace weightsync::server_side
