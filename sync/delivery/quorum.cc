#include "sync/delivery/quorum.h"

#include <charconv>
#include <cmath>
#include <condition_variable>
#include <deque>

#include "sync/base/interrupt.h"

namespace weightsync {
namespace {

struct NoAnswer : Error {
  NoAnswer() : Error(kEngine, "it does not answer") {}
};

Error::Kind kind_of(const EngineFailure& failure) {
  return failure.cause.kind() == Error::kOther ? Error::kEngine : failure.cause.kind();
}

}  // namespace

bool is_silence(const std::exception_ptr& failure) {
  try {
    if (failure) std::rethrow_exception(failure);
    return false;
  } catch (const std::exception& error) {
    return dynamic_cast<const NoAnswer*>(&error) != nullptr;
  }
}

Requirement Requirement::named(const std::string& text) {
  const auto reads_as = [&](auto& number) {
    const auto [stop, failure] = std::from_chars(text.data(), text.data() + text.size(), number);
    return failure == std::errc() && stop == text.data() + text.size();
  };
  Requirement made;
  made.text_ = text;
  if (size_t count = 0; reads_as(count)) {
    made.count_ = count;
  } else if (text != "all" &&
             !(reads_as(made.fraction_) && made.fraction_ >= 0 && made.fraction_ <= 1)) {
    throw Error(
        cat("require must be all, a number of engines, or a fraction from 0.0 to 1.0, not '", text,
            "'"));
  }
  return made;
}

size_t Requirement::of(size_t listed) const {
  constexpr double kSlack = 1e-9;  // in floating point, 0.07 * 100 is above 7
  return count_.value_or(
      static_cast<size_t>(std::ceil(fraction_ * static_cast<double>(listed) * (1 - kSlack))));
}

Error shortfall(std::vector<EngineFailure> absent, size_t listed, size_t required) {
  if (absent.empty())
    return {Error::kEngine, cat(required, " engines, as only ", listed, " are listed")};
  // Callers retry after kEngine, but must stop after kFenced. So kFenced is reported first.
  const auto fenced = std::ranges::find(absent, Error::kFenced, kind_of);
  if (fenced != absent.end() && kind_of(absent.front()) == Error::kEngine)
    std::swap(*fenced, absent.front());
  constexpr size_t kShown = 3;
  std::string text = cat(absent.front().name, ": ", absent.front().cause.what());
  for (size_t i = 1; i < std::min(kShown, absent.size()); ++i)
    text += cat("\nNor to ", absent[i].name, ": ", absent[i].cause.what());
  if (absent.size() > kShown || required != listed) {
    // The other engines may not have been tried.
    text += cat("\nThat leaves at most ", listed - absent.size(), " of ", listed, " engines, and ",
                required, " are required.");
  }
  return {kind_of(absent.front()), text};
}

std::vector<std::exception_ptr> await_quorum(const std::vector<QuorumCall>& calls, size_t enough) {
  const size_t count = calls.size();
  std::vector<std::exception_ptr> failures(count);
  std::mutex mutex;
  std::condition_variable changed;
  size_t ended = 0;
  size_t answered = 0;
  std::optional<Clock::time_point> since;  // when enough calls had succeeded
  if (enough == 0) since = Clock::now();

  std::deque<Interrupt> interrupts(count);
  const auto run_call = [&](size_t i) {
    const Interrupt::Scope scope(&interrupts[i]);
    try {
      if (enough == 0 && calls[i].grace == 0) throw NoAnswer();
      calls[i].call();
    } catch (const std::exception&) {
      failures[i] = interrupts[i].is_raised() ? std::make_exception_ptr(NoAnswer())
                                              : std::current_exception();
    }
    const std::lock_guard lock(mutex);
    ++ended;
    if (!failures[i] && ++answered == enough) since = Clock::now();
    changed.notify_all();
  };
  std::vector<std::future<void>> running(count);
  for (size_t i = 0; i < count; ++i) running[i] = std::async(std::launch::async, run_call, i);

  std::unique_lock lock(mutex);
  while (!changed.wait_until(lock, after(0.02).time(), [&] { return ended == count; })) {
    const double waited = since ? seconds_since(*since) : -1;
    lock.unlock();
    const bool is_interrupted = Interrupt::is_due();
    for (size_t i = 0; i < count; ++i) {
      if (is_interrupted || waited >= calls[i].grace) interrupts[i].raise();
    }
    lock.lock();
  }
  lock.unlock();
  return failures;
}

}  // namespace weightsync
