// When a checkpoint is due. It has no clock and no files of its own.
#pragma once

#include <cstdint>
#include <optional>

namespace weightsync::trainer_side {

/// A zero is never, except for `state_steps`, where it is always.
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
  std::optional<double> epoch;  // how many are done
  double minutes = 0;           // on any clock
};

/// "Every N" is due at each multiple of N, or at the first call past it. A run's first checkpoint
/// has resume state, as it could otherwise neither go on nor start afresh.
class Schedule {
 public:
  struct Due {
    bool checkpoint = false;
    bool state = false;
    bool operator==(const Due&) const = default;
  };

  /// `start` is the first call, or else where the run was resumed.
  Schedule(const SaveInterval& interval, const TrainingProgress& start, bool is_resumed);

  /// `save` overrides whether a checkpoint is due.
  Due at(const TrainingProgress& now, std::optional<bool> save, bool has_state) const;
  void note(const TrainingProgress& now, const Due& done);
  /// The next checkpoint has resume state, whatever its step.
  void require_state() { last_state_.reset(); }

 private:
  SaveInterval interval_;
  bool is_first_;
  TrainingProgress last_;  // its minutes are those of the last checkpoint
  std::optional<int64_t> last_state_;
};

}  // namespace weightsync::trainer_side
