#include "trainer_side/checkpoint/schedule.h"

#include <algorithm>
#include <cmath>

namespace weightsync::trainer_side {
namespace {

bool crosses(int64_t before, int64_t now, int64_t every) {
  return every > 0 && now / every > before / every;
}

}  // namespace

Schedule::Schedule(const Cadence& cadence, const Moment& start, bool is_resumed)
    : cadence_(cadence), is_first_(!is_resumed), last_(start) {
  if (is_resumed) {
    last_state_ = start.step;
    return;
  }
  last_.step = std::max<int64_t>(start.step - 1, 0);
  if (start.epoch) last_.epoch = std::nextafter(*start.epoch, 0);
}

Schedule::Due Schedule::at(const Moment& now, std::optional<bool> save, bool has_state) const {
  const bool wants_state =
      has_state && crosses(last_state_.value_or(last_.step), now.step, cadence_.state_steps);
  const bool checkpoint =
      save.value_or(wants_state || (is_first_ && cadence_.first) ||
                    crosses(last_.step, now.step, cadence_.steps) ||
                    (last_.epoch && now.epoch &&
                     crosses(static_cast<int64_t>(*last_.epoch), static_cast<int64_t>(*now.epoch),
                             cadence_.epochs)) ||
                    (cadence_.minutes > 0 && now.step != last_.step &&
                     now.minutes - last_.minutes >= cadence_.minutes));
  return {checkpoint,
          checkpoint && has_state && (wants_state || cadence_.state_steps == 0 || !last_state_)};
}

void Schedule::note(const Moment& now, const Due& done) {
  is_first_ = false;
  last_ = {now.step, now.epoch ? now.epoch : last_.epoch,
           done.checkpoint ? now.minutes : last_.minutes};
  if (done.state) last_state_ = now.step;
}

}  // namespace weightsync::trainer_side
