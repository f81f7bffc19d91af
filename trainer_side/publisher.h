// The trainer's side of weightsync. Every rank makes the same calls, from one thread at a time.
#pragma once

#include <deque>
#include <future>

#include "trainer_side/checkpoint_writer.h"
#include "trainer_side/fleet.h"

namespace weightsync {

struct PublisherOptions {
  std::vector<std::string> urls;   // rank 0's rule
  std::vector<Control> receivers;  // in this rank's process
  Path checkpoints;                // empty if there are none
  /// Called on rank 0, on the caller's thread, with the dtypes that are about to be saved.
  std::function<Sidecars(const Manifest&)> sidecars;
  std::optional<DType> dtype;
  std::optional<DType> checkpoint_dtype;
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
  ~Publisher();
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
  // A part of an update that the ranks have not yet all seen the end of.
  struct Pending {
    std::shared_ptr<Update> update;
    Update::Part part;
  };
  struct Unreported {
    std::optional<Error> failure;
    bool of_a_save = false;
  };
  struct Attempt {
    std::shared_ptr<const Captured> captured;
    std::optional<Error> failure;
  };
  struct Captures {
    Attempt sent;
    Attempt saved;
    std::vector<std::function<void(Deadline)>> judges;
  };

  std::shared_ptr<Update> run(const Intent& intent, const Describe& describe);
  std::shared_ptr<Update> capture_and_start(const Intent& intent, const Describe& describe);
  Roll open_call(const Intent& intent, const Describe& describe);
  Unreported settle(Group& group, const Flags& flags);
  Flags flags() const;
  void wait_for_background(size_t saves_left);
  /// Collective. An attempt that was not asked for is empty.
  Captures capture(const Roll& roll, int64_t step, bool delivers, bool saves);
  Attempt attempt(Snapshots& pool, const Roll& roll, const Manifest& encodings, Placement placement,
                  Captures& captures);
  /// The version, once its captures have their verdicts. If `is_last`, no other work follows that
  /// would report a refusal.
  std::shared_future<Version> identify(const std::shared_ptr<Update>& update, int64_t step,
                                       Captures captures, bool is_last);
  void start_delivery(const std::shared_ptr<Update>& update, int64_t step, Attempt sent,
                      const std::shared_future<Version>& version);
  void start_save(const std::shared_ptr<Update>& update, int64_t step, Attempt saved,
                  const std::shared_future<Version>& version);

  const std::shared_ptr<Group> trainer_;
  /// For the caller's thread: the trainer's group, unless that would wait for its GPU.
  std::shared_ptr<Group> group_;
  PublisherOptions options_;
  std::string incarnation_;
  uint64_t sequence_ = 0;
  bool closed_ = false;
  bool out_of_step_ = false;

  Crew capture_crew_;
  Capturers capturers_;
  std::string devices_hash_;
  Snapshots snapshots_;
  Snapshots recast_snapshots_;  // for checkpoints in a dtype of their own
  std::unique_ptr<Fleet> fleet_;
  std::shared_ptr<Crew> delivery_crew_;
  std::shared_ptr<Crew> save_crew_;

  std::vector<Pending> pending_;
  SnapshotReader save_reader_;
  std::future<void> verdicts_;
  std::future<void> delivery_;
  std::deque<std::shared_future<void>> saves_;
};

}  // namespace weightsync
