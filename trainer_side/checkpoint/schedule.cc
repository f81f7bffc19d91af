#include "trainer_side/checkpoint/schedule.h"

#include <algorithm>
#include <cmath>

namespace weightsync::trainer_side {
namespace {

bool crosses(int64_t before, int64_t now, int64_t every) {
  return every > 0 && now / every > before / every;
}

}  // namespace

Schedule::Schedule(const SaveInterval& interval, const TrainingProgress& start, bool is_resumed)
    : interval_(interval), is_first_(!is_resumed), last_(start) {
  if (is_resumed) {
    last_state_ = start.step;
    return;
  }
  last_.step = std::max<int64_t>(start.step - 1, 0);
  if (start.epoch) last_.epoch = std::nextafter(*start.epoch, 0);
}

Schedule::SaveDecision Schedule::at(const TrainingProgress& now, std::optional<bool> save,
                                    bool has_state) const {
  const bool wants_state =
      has_state && crosses(last_state_.value_or(last_.step), now.step, interval_.state_steps);
  const bool checkpoint =
      save.value_or(wants_state || (is_first_ && interval_.first) ||
                    crosses(last_.step, now.step, interval_.steps) ||
                    (last_.epoch && now.epoch &&
                     crosses(static_cast<int64_t>(*last_.epoch), static_cast<int64_t>(*now.epoch),
                             interval_.epochs)) ||
                    (interval_.minutes > 0 && now.step != last_.step &&
                     now.minutes - last_.minutes >= interval_.minutes));
  return {checkpoint,
          checkpoint && has_state && (wants_state || interval_.state_steps == 0 || !last_state_)};
}

void Schedule::note(const TrainingProgress& now, const SaveDecision& done) {
  is_first_ = false;
  last_ = {now.step, now.epoch ? now.epoch : last_.epoch,
           done.checkpoint ? now.minutes : last_.minutes};
  if (done.state) last_state_ = now.step;
}

}  // namespace weightsync::trainer_side
