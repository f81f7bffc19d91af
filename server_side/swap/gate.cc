#include "server_side/swap/gate.h"

#include "sync/base/interrupt.h"
#include "sync/base/log.h"

namespace weightsync::server_side {

void require_valid_weights(const std::string& fault) {
  if (fault.empty()) return;
  throw Error(Error::kEngine, cat("the engine's weights are not whole, as ", fault,
                                  ". The next version repairs them."));
}

Pin::~Pin() {
  gate_->release(thread_);
}

void Pin::require_valid_weights() const {
  server_side::require_valid_weights(fault_);
}

std::unique_ptr<Pin> Gate::pin(Nesting nesting, Deadline deadline) {
  std::unique_ptr<Pin> pin = pin_unchecked(nesting, deadline);
  if (pin) pin->require_valid_weights();
  return pin;
}

std::unique_ptr<Pin> Gate::pin_unchecked(Nesting nesting, Deadline deadline) {
  const std::thread::id thread = std::this_thread::get_id();
  std::unique_lock lock(mutex_);
  while (hook_thread_ != thread) {
    const Clock::time_point now = Clock::now();
    const bool is_blocking = now < blocks_pins_until_;
    const bool nested =
        nesting == kNested ? !holders_.empty() : nesting == kByThread && holders_.contains(thread);
    if (closed_ ? now >= invalid_at_ : nested || !is_blocking || pin_count_ < target_count_) {
      if (++pin_count_ > target_count_) changed_.notify_all();
      break;
    }
    if (now >= deadline) return nullptr;
    changed_.wait_until(lock,
                        std::min(deadline, closed_ ? invalid_at_ : blocks_pins_until_).time());
  }
  holders_.insert(thread);
  return std::unique_ptr<Pin>(new Pin(shared_from_this(), version_, fault()));
}

void Gate::release(std::thread::id thread) {
  const std::lock_guard lock(mutex_);
  holders_.erase(holders_.find(thread));
  if (holders_.empty()) changed_.notify_all();
}

int64_t Gate::close(std::optional<int64_t> pins, Deadline deadline,
                    const std::function<bool()>& is_abandoned) {
  constexpr double kPollSeconds = 0.1;
  constexpr double kQuietSeconds = 30;
  const Clock::time_point start = Clock::now();
  std::unique_lock lock(mutex_);
  settle_timer();
  target_count_ = pins.value_or(0);
  const auto has_passed = [&] { return pins && pin_count_ > *pins; };
  const auto has_drained = [&] { return holders_.empty() && pin_count_ >= target_count_; };
  closed_ = interrupted_ = has_expired_ = false;
  blocks_pins_until_ = Deadline::max();
  swap_waits_ = !has_passed();
  changed_.notify_all();
  const auto is_over = [&] { return has_passed() || has_drained() || interrupted_ || cancelled_; };
  Deadline warn_at = after(kQuietSeconds);
  while (!changed_.wait_until(lock, next_check(std::min(deadline, after(kPollSeconds))), is_over) &&
         Clock::now() < deadline) {
    lock.unlock();
    if (Clock::now() >= warn_at) {
      log::warning("a swap has waited ", kQuietSeconds, " s for ",
                   is_manual_ ? "the engine to call commit()" : "open pins, and blocks new ones");
      warn_at = Deadline::max();
    }
    const bool is_interrupted = Interrupt::is_due() || (is_abandoned && is_abandoned());
    lock.lock();
    interrupted_ |= is_interrupted;
  }
  swap_waits_ = false;
  const bool has_succeeded = (has_passed() || has_drained()) && !interrupted_ && !cancelled_;
  closed_ = has_succeeded && !has_passed();
  blocks_pins_until_ = has_succeeded && has_passed() ? deadline : Deadline::min();
  changed_.notify_all();
  if (has_succeeded) return pin_count_;
  if (cancelled_) throw Error("the receiver was closed");
  if (interrupted_) throw Error("the update was aborted");
  throw Error(cat("the swap gave up after ", static_cast<int>(seconds_since(start) * 10) / 10.0,
                  " s, ", why_not_closed()));
}

std::string Gate::why_not_closed() const {
  const char* remedy = ", or raise drain_timeout, and swap_timeout if the receiver has one";
  if (is_manual_) {
    return cat("waiting for the engine to call commit(). Call it ",
               pin_count_ < target_count_ ? "as often on all workers" : "more often", remedy);
  }
  if (holders_.empty()) {
    return cat("having taken ", pin_count_, " pin(s) where another worker has taken ",
               target_count_, ". All workers must take the same pins");
  }
  return cat("with ", holders_.size(), " pin(s) still open. Pin for less long", remedy,
             target_count_ > 0
                 ? ". Another worker may also have taken fewer pins, and left this one waiting"
                 : "");
}

void Gate::install(const Version& version, const std::function<void()>& hook) {
  {
    const std::lock_guard lock(mutex_);
    version_ = version;
    fault_.clear();
    hook_thread_ = std::this_thread::get_id();
  }
  hook();
  const std::lock_guard lock(mutex_);
  hook_thread_ = {};
}

void Gate::open() {
  const std::lock_guard lock(mutex_);
  settle_timer();
  closed_ = false;
  blocks_pins_until_ = Deadline::min();
  changed_.notify_all();
}

void Gate::invalidate(const std::string& reason) {
  {
    const std::lock_guard lock(mutex_);
    settle_timer();
    fault_ = reason;
    version_.reset();
  }
  open();
}

void Gate::invalidate_at(Deadline deadline) {
  const std::lock_guard lock(mutex_);
  settle_timer();
  invalid_at_ = std::move(deadline);
  changed_.notify_all();
}

void Gate::stop_timer() {
  const std::lock_guard lock(mutex_);
  settle_timer();
  if (has_expired_) throw Error("timed out, with the engine paused");
}

bool Gate::has_live_swap() const {
  const std::lock_guard lock(mutex_);
  return swap_waits_ || (closed_ && seconds_since(renewed_.last()) < kGraceSeconds);
}

void Gate::interrupt() {
  const std::lock_guard lock(mutex_);
  interrupted_ = true;
  changed_.notify_all();
}

void Gate::cancel_swaps() {
  const std::lock_guard lock(mutex_);
  cancelled_ = true;
  changed_.notify_all();
}

std::string Gate::fault() const {
  return Clock::now() >= invalid_at_ ? "an update was never committed" : fault_;
}

void Gate::settle_timer() {
  has_expired_ |= Clock::now() >= invalid_at_;
  fault_ = fault();
  if (!fault_.empty()) version_.reset();
  invalid_at_ = Deadline::max();
}

Gate::State Gate::state() const {
  const std::lock_guard lock(mutex_);
  std::string why = fault();
  return {why.empty() ? version_ : std::nullopt,
          closed_,
          swap_waits_,
          !holders_.empty(),
          std::move(why),
          pin_count_};
}

bool Gate::is_in_hook() const {
  const std::lock_guard lock(mutex_);
  return hook_thread_ == std::this_thread::get_id();
}

}  // namespace weightsync::server_side
