#include "server_side/sessions.h"

#include <algorithm>

#include "sync/log.h"

// Sessions are moved into locals and so destroyed after the lock is released, because they may hold
// a framework's tensors.
namespace weightsync::server_side {
namespace {

constexpr size_t kMostOffered = 8;
constexpr size_t kMostFenced = 4096;
constexpr const char* kTakenOver = "a newer trainer has taken the engine over";

std::shared_ptr<Session> cut_off(std::shared_ptr<Session>& session) {
  if (session) session->inlet->abort();
  return std::exchange(session, nullptr);
}

}  // namespace

void Sessions::require_unfenced(const std::string& incarnation) const {
  if (std::ranges::find(fenced_, incarnation) != fenced_.end()) {
    throw Error(Error::kFenced, kTakenOver);
  }
}

void Sessions::require_admissible(const Session& session) const {
  if (closed_) throw Error("the receiver was closed");
  require_unfenced(session.incarnation);
  const bool is_held = trainer_ && trainer_->inlet->connected();
  if (!session.claims()) {
    if (!is_held || session.forced) return;
    throw Error(Error::kFenced,
                "a live trainer holds the engine; add --force to push all the same");
  }
  if (session.incarnation == holder_.incarnation) {
    if (session.catches_up && is_held) throw Error("the trainer has a link to it already");
    return;
  }
  if (!holder_.run_id.empty() && session.run_id != holder_.run_id) {
    throw Error(Error::kFenced,
                cat("the engine belongs to the run '", holder_.run_id,
                    "' until a publisher with that run_id closes, or the engine restarts"));
  }
  if (session.epoch < holder_.epoch && (!holder_.has_ended || session.catches_up))
    throw Error(Error::kFenced, kTakenOver);
}

void Sessions::offer(std::shared_ptr<Session> session) {
  const std::lock_guard lock(mutex_);
  require_admissible(*session);
  offered_.push_back(std::move(session));
  if (offered_.size() > kMostOffered) offered_.pop_front();
}

void Sessions::sweep() {
  const std::lock_guard lock(mutex_);
  std::erase_if(offered_,
                [](const auto& session) { return session->offered_until < Clock::now(); });
}

std::shared_ptr<Session> Sessions::attach(const std::string& key, Deadline deadline) {
  std::shared_ptr<Session> session;
  {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find(offered_, key, &Session::key);
    if (found == offered_.end()) throw Error("no such session was opened");
    session = *found;
    // Earlier offers to the same publisher were for transports that failed their probe.
    std::erase_if(offered_, [&](const auto& other) {
      return other->incarnation == session->incarnation && other->is_push == session->is_push;
    });
  }
  session->inlet->accept(session->senders, deadline);

  std::shared_ptr<Session> old_push;
  std::shared_ptr<Session> old_trainer;
  const std::lock_guard lock(mutex_);
  require_admissible(*session);
  old_push = cut_off(push_);
  if (session->claims()) {
    old_trainer = cut_off(trainer_);
    hand_to({session->incarnation, session->epoch, session->run_id});
  }
  (session->is_push ? push_ : trainer_) = session;
  return session;
}

void Sessions::hand_to(const Claim& claim) {
  if (!holder_.incarnation.empty() && holder_.incarnation != claim.incarnation) {
    fenced_.push_back(holder_.incarnation);
    log::info("the trainer ", claim.incarnation, " takes over from ", holder_.incarnation);
  }
  if (fenced_.size() > kMostFenced) fenced_.pop_front();
  holder_ = claim;
}

void Sessions::take_over(const std::string& incarnation, const std::string& run_id) {
  std::vector<std::shared_ptr<Session>> ended;
  const std::lock_guard lock(mutex_);
  require_admissible({.incarnation = incarnation, .epoch = holder_.epoch, .run_id = run_id});
  if (holder_.incarnation == incarnation) return;
  ended = {cut_off(trainer_), cut_off(push_)};
  hand_to({incarnation, holder_.epoch, run_id});
}

void Sessions::leave(const std::string& incarnation) {
  const std::lock_guard lock(mutex_);
  if (holder_.incarnation == incarnation) holder_ = {incarnation, holder_.epoch, "", true};
}

Claim Sessions::holder() const {
  const std::lock_guard lock(mutex_);
  return holder_;
}

void Sessions::release() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Session> trainer = trainer_;
  lock.unlock();
  if (trainer) trainer->inlet->release();
}

std::shared_ptr<Session> Sessions::find(const std::string& key,
                                        const std::string& incarnation) const {
  const std::lock_guard lock(mutex_);
  require_unfenced(incarnation);
  if (trainer_ && trainer_->key == key) return trainer_;
  if (push_ && push_->key == key) return push_;
  throw Error(closed_ ? "the receiver was closed"
                      : "the session has ended, as after a restart of the engine");
}

void Sessions::end(const std::string& key) {
  std::shared_ptr<Session> ended;
  const std::lock_guard lock(mutex_);
  if (trainer_ && trainer_->key == key) ended = cut_off(trainer_);
  if (push_ && push_->key == key) ended = cut_off(push_);
}

void Sessions::close() {
  std::vector<std::shared_ptr<Session>> ended;
  const std::lock_guard lock(mutex_);
  closed_ = true;
  offered_.clear();
  ended = {cut_off(trainer_), cut_off(push_)};
}

bool Sessions::has_live_trainer() const {
  const std::lock_guard lock(mutex_);
  return trainer_ && trainer_->inlet->connected();
}

}  // namespace weightsync::server_side
