// The engine as trainers see it, on worker 0. It has all workers take each step of an update
// before any takes the next.
#pragma once

#include <atomic>

#include "server_side/history.h"
#include "server_side/team.h"

namespace weightsync::server_side {

class Lead final : public Service {
 public:
  struct Options {
    std::shared_ptr<const Catalog> declared;
    LoadRules rules;
    double swap_timeout = 30;
    bool waits_for_version = false;
    SharedConfig config;
  };
  Lead(Team team, Options options);

  bool has_call(const std::string& call, bool with_body) const override;
  std::string fault() override;
  std::string why_not_ready() override;
  size_t most_tensors() const override {
    return team_.own().has_loader() ? kMostTensors : options_.declared->tensors.size();
  }

  /// These two are for a trainer in this process that feeds the loader itself.
  void take_over(const std::string& incarnation, const std::string& run_id);
  /// As Swapper::load_with.
  double load_with(const Version& version, const std::function<void()>& load, Deadline deadline);

  /// Fails the update in progress, and refuses later ones.
  void close();

 private:
  static constexpr const char* kCalledOff = "an update in place was called off";

  using Call = Json (Lead::*)(const Json&);
  static const std::map<std::string, Call>& calls(bool with_body);
  Json answer(const std::string& call, const Json& body) override;

  Json status(const Json& body);
  Json slots(const Json& body);
  Json open(const Json& body);
  Json attach(const Json& body);
  Json receive(const Json& body);
  Json stage(const Json& body);
  Json commit(const Json& body);
  Json abort(const Json& body);
  Json verify(const Json& body);
  Json release(const Json& body);
  Json rollback(const Json& body);
  Json leave(const Json& body);
  Json lend(const Json& body);
  Json send(const Json& body);
  Json probe(const Json& body);

  /// Runs a step of an update. A failure ends the session, and says what the engine serves now.
  Json update(const Json& body, const std::function<Json(const Session&, Deadline)>& step);
  /// These six need the lock.
  Json header_of(const Json& body) const;
  void begin(const Version& version, const Session& session);
  void require_base(const Session& session, const std::vector<std::string>& digests,
                    Deadline deadline) const;
  void pause(const Json& body, Deadline deadline);
  Json swap_in(const Json& body, std::string_view way, History::Source source, Deadline deadline);
  void call_off(const std::string& reason);

  /// What was declared, and then what a trainer has offered to a loader.
  std::shared_ptr<const Catalog> catalog_with(const Manifest& offered) const;
  std::unique_lock<std::timed_mutex> lock_between_updates(Deadline deadline);
  std::shared_ptr<const Served> served_to_lend() const;
  bool awaits_first_version() const;
  Deadline deadline_for(const Json& body) const;
  bool is_in_place() const { return team_.own().swap_mode() == SwapMode::kInPlace; }
  std::string serving_sentence() const;

  const Team team_;
  const Options options_;
  const Json layout_json_;
  const std::string hash_;
  const std::string instance_;  // random, so that a trainer can tell two URLs of one engine
  std::timed_mutex attaching_;  // so that all workers agree on which trainer is the newest

  struct Pending {
    Version version;
    std::string session;
    std::shared_ptr<const Catalog> catalog;  // these two once it is staged
    std::vector<std::string> digests;
    /// Whether it arrives in the weights themselves, with the workers paused.
    bool arrives_in_place = false;
    /// Whether a worker's weights may have changed, so that the engine is a mixture.
    bool has_touched = false;
    /// After it, a worker that has paused may have given its weights up.
    Deadline word_due = Deadline::max();
  };
  std::timed_mutex updating_;
  std::optional<Pending> pending_;
  uint64_t attempt_ = 0;
  std::atomic<bool> staging_ = false;
  History history_;
};

}  // namespace weightsync::server_side
