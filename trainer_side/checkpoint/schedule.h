// Decides when a checkpoint is due. It reads no clock and no files.
#pragma once

#include <cstdint>
#include <optional>

namespace weightsync::trainer_side {

/// Zero means never, except for `state_steps`, where it means with every checkpoint.
struct SaveInterval {
  int64_t steps = 0;
  int64_t epochs = 0;
  double minutes = 0;
  bool first = false;
  bool final = false;
  int64_t state_steps = 0;

  bool is_set() const {
    return steps > 0 || epochs > 0 || minutes > 0 || first || final || state_steps > 0;
  }
};

struct TrainingProgress {
  int64_t step = 0;
  std::optional<double> epoch;  // the number of epochs done
  double minutes = 0;           // on any clock
};

/// "Every N" is due at each multiple of N, or at the first call past it. A run's first checkpoint
/// always has resume state, because the run could otherwise neither resume nor start afresh in its
/// folder.
class Schedule {
 public:
  struct SaveDecision {
    bool checkpoint = false;
    bool state = false;
    bool operator==(const SaveDecision&) const = default;
  };

  /// `start` is the progress at the first call, or at the checkpoint that was resumed.
  Schedule(const SaveInterval& interval, const TrainingProgress& start, bool is_resumed);

  /// `save` overrides whether a checkpoint is due.
  SaveDecision at(const TrainingProgress& now, std::optional<bool> save, bool has_state) const;
  void note(const TrainingProgress& now, const SaveDecision& done);
  /// Makes the next checkpoint include resume state, whatever its step.
  void require_state() { last_state_.reset(); }

 private:
  SaveInterval interval_;
  bool is_first_;
  TrainingProgress last_;  // of the last call, but with the minutes of the last checkpoint
  std::optional<int64_t> last_state_;
};

}  // namespace weightsync::trainer_side
