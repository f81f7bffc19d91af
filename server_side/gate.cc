#include "server_side/gate.h"

namespace weightsync::server_side {

Pin::~Pin() {
  gate_->release(thread_);
}

std::unique_ptr<Pin> Gate::pin(Nesting nesting, Deadline deadline) {
  const std::thread::id thread = std::this_thread::get_id();
  std::unique_lock lock(mutex_);
  while (true) {
    if (const std::string why = fault(); !why.empty()) {
      throw Error(Error::kEngine, cat("the engine's weights are not whole, as ", why,
                                      ". The next version repairs them."));
    }
    const bool nested =
        nesting == kNested ? !holders_.empty() : nesting == kByThread && holders_.contains(thread);
    if (closed_ ? swapper_ == thread : !swap_waits_ || nested) break;
    if (Clock::now() >= deadline) return nullptr;
    changed_.wait_until(lock, std::min(deadline, spoils_at_));
  }
  holders_.insert(thread);
  return std::unique_ptr<Pin>(new Pin(shared_from_this(), version_));
}

void Gate::release(std::thread::id thread) {
  const std::lock_guard lock(mutex_);
  holders_.erase(holders_.find(thread));
  if (holders_.empty()) changed_.notify_all();
}

void Gate::close(Deadline deadline) {
  const Clock::time_point start = Clock::now();
  std::unique_lock lock(mutex_);
  swap_waits_ = true;
  changed_.wait_until(lock, deadline, [&] { return holders_.empty() || cancelled_; });
  swap_waits_ = false;
  if (cancelled_ || !holders_.empty()) {
    changed_.notify_all();
    if (cancelled_) throw Error("the receiver was closed");
    throw Error(cat("the swap gave up after ", static_cast<int>(seconds_since(start) * 10) / 10.0,
                    " s, with ", holders_.size(),
                    " pin(s) still open. Pin for less long, or raise swap_timeout and the "
                    "publisher's timeout"));
  }
  closed_ = true;
}

void Gate::install(const Version& version) {
  const std::lock_guard lock(mutex_);
  version_ = version;
  fault_.clear();
  spoils_at_ = Deadline::max();
  swapper_ = std::this_thread::get_id();
}

void Gate::open() {
  const std::lock_guard lock(mutex_);
  closed_ = false;
  swapper_ = {};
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
  changed_.notify_all();
}

std::string Gate::fault() const {
  return Clock::now() >= spoils_at_ ? "an update in place was never committed" : fault_;
}

Gate::State Gate::state() const {
  const std::lock_guard lock(mutex_);
  std::string why = fault();
  return {why.empty() ? version_ : std::nullopt, closed_, std::move(why)};
}

}  // namespace weightsync::server_side
