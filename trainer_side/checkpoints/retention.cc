#include "trainer_side/checkpoints/retention.h"

namespace weightsync::trainer_side {
namespace {

// Of two that are as good, the older counts.
std::vector<size_t> best_of(const std::vector<Listed>& all, const Retention& retention) {
  std::vector<size_t> rated;
  for (size_t i = 0; i < all.size(); ++i) {
    if (all[i].record->metrics.contains(retention.metric)) rated.push_back(i);
  }
  std::ranges::sort(rated, {}, [&](size_t i) {
    const double value = all[i].record->metrics.at(retention.metric);
    return std::pair(retention.higher_is_better ? -value : value, i);
  });
  rated.resize(std::min<size_t>(rated.size(), retention.best));
  return rated;
}

}  // namespace

std::vector<Listed> surplus_of(std::vector<Listed> all, const Retention& retention,
                               const std::function<bool(const Listed&)>& is_intact) {
  if (retention.keeps_all()) return {};
  std::erase_if(all, std::mem_fn(&Listed::is_users));
  std::vector<bool> kept(all.size());
  for (size_t i = 0; i < all.size(); ++i) {
    const Record& record = *all[i].record;
    kept[i] = record.is_named || all[i].is_linked_to ||
              all.size() - i <= std::max<size_t>(retention.last, 1) ||
              (retention.every > 0 && record.step % retention.every == 0);
  }
  for (const size_t i : best_of(all, retention)) kept[i] = true;

  for (const bool with_state : {true, false}) {
    const auto counts = [&](size_t i) { return !with_state || all[i].record->can_resume(); };
    size_t oldest_at_risk = 0;
    while (oldest_at_risk < all.size() && (kept[oldest_at_risk] || !counts(oldest_at_risk)))
      ++oldest_at_risk;
    for (size_t i = all.size(); i-- > oldest_at_risk;) {
      if (!counts(i) || !is_intact(all[i])) continue;
      kept[i] = true;
      break;
    }
  }
  std::vector<Listed> surplus;
  for (size_t i = 0; i < all.size(); ++i) {
    if (!kept[i]) surplus.push_back(all[i]);
  }
  return surplus;
}

}  // namespace weightsync::trainer_side
