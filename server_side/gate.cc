#include "server_side/gate.h"

namespace weightsync::server_side {

Pin::~Pin() {
  gate_->release(thread_);
}

std::unique_ptr<Pin> Gate::pin(Nesting nesting, Deadline deadline) {
  const std::thread::id thread = std::this_thread::get_id();
  std::unique_lock lock(mutex_);
  while (true) {
    throw_if_spoilt();
    const bool nested =
        nesting == kNested ? !holders_.empty() : nesting == kByThread && holders_.contains(thread);
    const Clock::time_point now = Clock::now();
    const bool is_held = now < held_until_;
    if (closed_ ? swapper_ == thread : nested) break;
    if (!closed_ && (!is_held || taken_ < allowed_)) {
      ++taken_;
      break;
    }
    if (now >= deadline) return nullptr;
    changed_.wait_until(lock, std::min({deadline, spoils_at_, is_held ? held_until_ : deadline}));
  }
  holders_.insert(thread);
  return std::unique_ptr<Pin>(new Pin(shared_from_this(), version_));
}

void Gate::release(std::thread::id thread) {
  const std::lock_guard lock(mutex_);
  holders_.erase(holders_.find(thread));
  if (holders_.empty()) changed_.notify_all();
}

void Gate::throw_if_spoilt() const {
  if (const std::string why = fault(); !why.empty()) {
    throw Error(Error::kEngine, cat("the engine's weights are not whole, as ", why,
                                    ". The next version repairs them."));
  }
}

void Gate::require_whole() const {
  const std::lock_guard lock(mutex_);
  throw_if_spoilt();
}

int64_t Gate::hold(Deadline deadline) {
  const std::lock_guard lock(mutex_);
  allowed_ = taken_;
  held_until_ = cancelled_ ? Deadline::min() : deadline;
  return taken_;
}

void Gate::close(int64_t pins, Deadline deadline) {
  const Clock::time_point start = Clock::now();
  std::unique_lock lock(mutex_);
  // After a hold that ran out, this worker may be ahead of the count that the others stop at.
  const bool has_overrun = start >= held_until_ && taken_ > pins;
  const auto has_drained = [&] { return holders_.empty() && taken_ >= pins; };
  allowed_ = pins;
  held_until_ = Deadline::max();
  swap_waits_ = true;
  changed_.notify_all();
  changed_.wait_until(lock, deadline, [&] { return has_drained() || cancelled_ || has_overrun; });
  swap_waits_ = false;
  held_until_ = Deadline::min();
  closed_ = closed_ || (has_drained() && !cancelled_ && !has_overrun);
  if (closed_ && !cancelled_) return;
  changed_.notify_all();
  if (cancelled_) throw Error("the receiver was closed");
  if (has_overrun) throw Error("timed out before the swap began");
  throw Error(cat("the swap gave up after ", static_cast<int>(seconds_since(start) * 10) / 10.0,
                  " s, ", why_not_closed()));
}

std::string Gate::why_not_closed() const {
  const char* remedy = ", or raise swap_timeout and the publisher's timeout";
  if (is_manual_) {
    return cat("waiting for the engine to call commit(). Call it ",
               taken_ < allowed_ ? "as often on all workers" : "more often", remedy);
  }
  if (holders_.empty()) {
    return cat("having taken ", taken_, " pin(s) of this version where another worker has taken ",
               allowed_, ". All workers must take the same pins");
  }
  return cat("with ", holders_.size(), " pin(s) still open. Pin for less long", remedy);
}

void Gate::install(const Version& version) {
  const std::lock_guard lock(mutex_);
  version_ = version;
  fault_.clear();
  taken_ = 0;
  spoils_at_ = Deadline::max();
  swapper_ = std::this_thread::get_id();
}

void Gate::open() {
  const std::lock_guard lock(mutex_);
  closed_ = false;
  swapper_ = {};
  held_until_ = Deadline::min();
  spoils_at_ = Deadline::max();
  changed_.notify_all();
}

void Gate::spoil(const std::string& reason) {
  {
    const std::lock_guard lock(mutex_);
    fault_ = reason;
    version_.reset();
  }
  open();
}

void Gate::spoil_at(Deadline deadline) {
  const std::lock_guard lock(mutex_);
  spoils_at_ = deadline;
  changed_.notify_all();
}

void Gate::cancel_swaps() {
  const std::lock_guard lock(mutex_);
  cancelled_ = true;
  if (!swap_waits_) held_until_ = Deadline::min();
  changed_.notify_all();
}

std::string Gate::fault() const {
  return Clock::now() >= spoils_at_ ? "an update was never committed" : fault_;
}

Gate::State Gate::state() const {
  const std::lock_guard lock(mutex_);
  std::string why = fault();
  return {why.empty() ? version_ : std::nullopt, closed_, swap_waits_, std::move(why)};
}

bool Gate::is_swapping_here() const {
  const std::lock_guard lock(mutex_);
  return swapper_ == std::this_thread::get_id();
}

}  // namespace weightsync::server_side
