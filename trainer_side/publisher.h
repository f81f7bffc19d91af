// The trainer's side of weightsync. Every rank makes the same calls, from one thread at a time.
#pragma once

#include "trainer_side/background.h"

namespace weightsync::trainer_side {

struct PublisherOptions {
  std::vector<std::string> urls;   // rank 0's rule
  std::vector<Control> receivers;  // in this rank's process
  Path checkpoints;                // empty if there are none
  /// Called on rank 0, on the caller's thread, with what is about to be saved.
  std::function<Sidecars(const Form&)> sidecars;
  Encoding encoding;
  Encoding checkpoint_encoding;
  std::string transport = "auto";
  Token token;  // rank 0's counts
  double timeout = 60;
  double connect_timeout = 60;
  /// Runs now and then while the constructor waits for an engine, and may throw to end the wait.
  std::function<void()> check_interrupt = [] {};
  bool is_push = false;
  bool force = false;
};

class Publisher {
 public:
  /// Connects, and refuses a model that does not fit the engines.
  Publisher(std::shared_ptr<Group> group, const Describe& describe, PublisherOptions options);
  /// Finishes pending work, with no collective on the trainer's group.
  ~Publisher() = default;
  Publisher(const Publisher&) = delete;
  Publisher& operator=(const Publisher&) = delete;

  /// These return once the model is captured, or on a GPU once that is queued. They throw an
  /// earlier failure that no wait reported.
  std::shared_ptr<Update> publish(const Describe& describe, int64_t step, bool save);
  std::shared_ptr<Update> save(const Describe& describe, int64_t step);

  /// Finishes pending work, and throws a failure that no wait reported. Unless `collective`, that
  /// is judged on this rank alone.
  void close(bool collective);

 private:
  std::shared_ptr<Update> run(const Intent& intent, const Describe& describe);
  std::shared_ptr<Update> capture_and_start(const Intent& intent, const Describe& describe);
  Roll open_call(const Intent& intent, const Describe& describe);
  Flags flags() const;
  SharedForm form_to_store(const Model& model, const SharedForm& sent);
  /// These three are collective.
  Captures capture(const Roll& roll, int64_t step, bool delivers, bool saves);
  Attempt attempt(Snapshots& pool, const Roll& roll, const SharedForm& form, Placement placement,
                  Captures& captures);
  void start_save(const Background::Job& job, Attempt saved);

  const std::shared_ptr<Group> trainer_;
  /// For the caller's thread: the trainer's group, unless that would wait for its GPU.
  std::shared_ptr<Group> group_;
  PublisherOptions options_;
  std::string incarnation_;
  uint64_t sequence_ = 0;
  bool closed_ = false;
  bool out_of_step_ = false;

  Stages stages_;
  std::pair<SharedForm, SharedForm> forms_;  // one that was sent, and what is stored beside it
  Crew capture_crew_;
  Capturers capturers_;
  std::string devices_hash_;
  Snapshots snapshots_;
  Snapshots recast_snapshots_;  // for checkpoints in a dtype of their own
  std::unique_ptr<Fleet> fleet_;
  Background background_;  // last, as its jobs use the others
};

}  // namespace weightsync::trainer_side
