// The engine as trainers see it, on worker 0. It has all workers take each step of an update
// before any takes the next.
#pragma once

#include <atomic>
#include <thread>

#include "server_side/coordinator/history.h"
#include "server_side/coordinator/watch_lease.h"
#include "server_side/coordinator/worker_group.h"

namespace weightsync::server_side {

/// What a relay adds to its lead's calls. Any thread may call these.
struct RelayHooks {
  std::function<void(Json& status)> amend_status;
  std::function<void(const std::string& incarnation)> on_leave;
};

class Coordinator final : public Service {
 public:
  struct Options {
    std::shared_ptr<const Catalog> declared;
    LoadRules rules;
    double swap_timeout = 30;
    bool waits_for_version = false;
    SharedConfig config;
    RelayHooks relay;
  };
  Coordinator(WorkerGroup workers, Options options);

  bool has_call(const std::string& call, bool with_body) const override;
  std::string fault() override;
  std::string why_not_ready() override;
  size_t most_tensors() const override {
    return workers_.own().has_loader() ? kMostTensors : options_.declared->tensors.size();
  }

  /// These two are for a trainer in this process that feeds the loader itself.
  void require_admissible(const Credentials& credentials) const;
  /// Takes the engine over, and then does as Swapper::load_with.
  double load_with(const Credentials& credentials, const Version& version,
                   const std::function<void()>& load, Deadline deadline);

  /// For a relay, one of whose engines has come this far. If a push or a rollback has brought it
  /// there, this returns once the relay's trainer knows.
  void advance_to(const VersionOrder& order);

  /// Fails the update in progress, and refuses later ones.
  void close();

 private:
  static constexpr const char* kAborted = "an update in place was called off";

  using Call = Json (Coordinator::*)(const Json&);
  static const std::map<std::string, Call>& calls(bool with_body);
  Json answer(const std::string& call, const Json& body) override;

  Json status(const Json& body);
  Json watch(const Json& body);
  Json slots(const Json& body);
  Json open(const Json& body);
  Json attach(const Json& body);
  Json receive(const Json& body);
  Json stage(const Json& body);
  Json commit(const Json& body);
  Json abort(const Json& body);
  Json verify(const Json& body);
  Json release(const Json& body);
  Json restage(const Json& body);
  Json hold(const Json& body);
  Json rollback(const Json& body);
  Json leave(const Json& body);
  Json lend(const Json& body);
  Json send(const Json& body);
  Json probe(const Json& body);

  /// Runs a step of an update. A failure ends the session, and says what the engine serves now.
  Json update(const Json& body, const std::function<Json(const Session&, Deadline)>& step);
  /// Precedes a session's first version, without the lock, which a frozen trainer's update holds.
  void activate(const Session& session, Deadline deadline);
  void require_current(const Credentials& credentials) const;
  /// These need the lock.
  Json header_of(const Json& body) const;
  void begin(const Version& version, const Session& session);
  void require_base(const Session& session, const std::vector<std::string>& digests,
                    Deadline deadline) const;
  /// The workers expect the next step by `deadline`, and wait for their pins until `pins_by`.
  void pause(const Json& body, Deadline deadline, Deadline pins_by);
  Json swap_in(const Json& body, std::string_view way, History::Source source, Deadline deadline);
  void abort_update(const std::string& reason);
  struct Pending;
  Pending take_pending();
  void stage_previous(const Json& body, Deadline deadline);
  /// A failure calls the rollback off, and says what the engine serves now.
  void roll_back_step(const std::function<void()>& step);

  /// The thread that resumes an engine whose rollback was neither committed nor aborted.
  void end_late_holds(const std::stop_token& stop);

  /// What was declared, and then what a trainer has offered to a loader.
  std::shared_ptr<const Catalog> catalog_with(const Manifest& offered) const;
  /// Takes the lock, once no rollback but the one with that name holds the engine paused. The first
  /// returns an unlocked lock at the deadline, and the second throws.
  std::unique_lock<std::timed_mutex> try_lock(Deadline deadline, const std::string& rollback);
  std::unique_lock<std::timed_mutex> lock_between_updates(Deadline deadline,
                                                          const std::string& rollback = "");
  std::shared_ptr<const ServedVersion> served_to_export() const;
  bool awaits_first_version() const;
  Deadline deadline_for(const Json& body) const;
  bool is_in_place() const { return workers_.own().swap_mode() == SwapMode::kInPlace; }
  std::string serving_sentence() const;
  /// The failure, followed by that sentence.
  Error with_state(const std::exception& cause) const;

  const WorkerGroup workers_;
  const Options options_;
  const Json layout_json_;
  const std::string hash_;
  const std::string instance_;   // random, so that a trainer can tell two URLs of one engine
  std::timed_mutex activating_;  // so that all workers agree on which trainer is the newest

  struct Pending {
    Version version;
    std::string session;   // empty if the engine has the version already
    std::string rollback;  // the name of the rollback that it is part of, if any
    VersionOrder order;
    std::shared_ptr<const Catalog> catalog;  // these two once it is staged
    std::vector<std::string> digests;
    /// Whether it arrives in the weights themselves, with the workers paused.
    bool arrives_in_place = false;
    /// Whether a worker's weights may have changed, so that the engine is a mixture.
    bool has_touched = false;
    /// After it, a worker that has paused may have given its weights up.
    Deadline word_due = Deadline::max();
    Deadline held_until;
  };
  std::timed_mutex updating_;
  std::optional<Pending> pending_;
  uint64_t attempt_ = 0;
  std::atomic<bool> staging_ = false;
  History history_;
  WatchLease watch_lease_;

  /// Whether the workers have paused for the pending rollback. It changes only under the lock.
  std::atomic<bool> is_held_ = false;
  std::condition_variable_any hold_changed_;
  std::string last_rollback_;
  std::jthread hold_timer_;  // from the first hold on
};

}  // namespace weightsync::server_side
