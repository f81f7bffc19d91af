#include "server_side/swap/sessions.h"

#include <algorithm>

#include "sync/base/log.h"

// Ended sessions are moved into local variables, so that they are destroyed after the lock is
// released. They may hold a framework's tensors.
namespace weightsync::server_side {
namespace {

constexpr size_t kMostWaiting = 8;  // the limit for offered sessions, and again for idle ones
constexpr size_t kMostFenced = 4096;

std::shared_ptr<Session> disconnect(std::shared_ptr<Session>& session) {
  if (session) session->abort();
  return std::exchange(session, nullptr);
}

template <typename Predicate>
void disconnect_if(std::deque<std::shared_ptr<Session>>& sessions,
                   std::vector<std::shared_ptr<Session>>& ended, const Predicate& is_over) {
  for (std::shared_ptr<Session>& session : sessions) {
    if (is_over(*session)) ended.push_back(disconnect(session));
  }
  std::erase(sessions, nullptr);
}

bool is_connected(const std::shared_ptr<Session>& session) {
  return session && session->data_receiver->connected();
}

// A sender has one session for its versions, and one for a push or a catch-up.
bool replaces(const Session& newer, const Session& older) {
  return newer.credentials.sender == older.credentials.sender &&
         newer.credentials.is_trainer() == older.credentials.is_trainer();
}

}  // namespace

void Sessions::require_unfenced(const std::string& incarnation) const {
  if (std::ranges::find(fenced_, incarnation) != fenced_.end()) {
    throw Error(Error::kFenced, kTakenOver);
  }
}

void Sessions::check(const Credentials& credentials) const {
  if (closed_) throw Error("the receiver was closed");
  require_unfenced(credentials.incarnation);
  if (!credentials.claims()) {
    if (!is_holder_connected() || credentials.force) return;
    throw Error(Error::kFenced, kHasLiveTrainer);
  }
  if (credentials.incarnation == holder_.incarnation) {
    if (credentials.catches_up() && is_connected(trainer_))
      throw Error("the trainer has a link to it already");
    return;
  }
  if (!holder_.run_id.empty() && credentials.run_id != holder_.run_id) {
    throw Error(Error::kFenced,
                cat("the engine belongs to the run '", holder_.run_id,
                    "' until a publisher with that run_id closes, or the engine restarts"));
  }
  const bool must_yield =
      !holder_.incarnation.empty() && (!holder_.has_ended || credentials.catches_up());
  if (must_yield && credentials.started < holder_.started) throw Error(Error::kFenced, kTakenOver);
}

void Sessions::require_admissible(const Credentials& credentials) const {
  const std::lock_guard lock(mutex_);
  check(credentials);
}

void Sessions::offer(std::shared_ptr<Session> session) {
  const std::lock_guard lock(mutex_);
  check(session->credentials);
  offered_.push_back(std::move(session));
  if (offered_.size() > kMostWaiting) offered_.pop_front();
}

void Sessions::sweep() {
  std::vector<Shared> ended;
  const std::lock_guard lock(mutex_);
  std::erase_if(offered_,
                [](const auto& session) { return session->offered_until < Clock::now(); });
  disconnect_if(idle_, ended, [](const Session& each) { return !each.data_receiver->connected(); });
}

void Sessions::attach(const std::string& key, Deadline deadline) {
  Shared session;
  {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find(offered_, key, &Session::key);
    if (found == offered_.end()) throw Error("no such session was opened");
    session = *found;
    // Earlier offers to the same publisher were for transports that failed their probe.
    std::erase_if(offered_, [&](const Shared& other) { return replaces(*session, *other); });
  }
  session->data_receiver->accept(session->senders, deadline);

  std::vector<Shared> ended;
  const std::lock_guard lock(mutex_);
  check(session->credentials);
  const auto is_over = [&](const Session& other) {
    return replaces(*session, other) || !other.data_receiver->connected();
  };
  if (trainer_ && is_over(*trainer_)) ended.push_back(disconnect(trainer_));
  disconnect_if(idle_, ended, is_over);
  idle_.push_back(session);
  if (idle_.size() > kMostWaiting) {  // its publisher connects again for its next version
    ended.push_back(disconnect(idle_.front()));
    idle_.pop_front();
  }
}

bool Sessions::is_idle(const std::string& key) const {
  const std::lock_guard lock(mutex_);
  return std::ranges::find(idle_, key, &Session::key) != idle_.end();
}

void Sessions::activate(const std::string& key) {
  std::vector<Shared> ended;
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find(idle_, key, &Session::key);
  if (found == idle_.end()) return;  // if the session has ended, the update's next step reports it
  check((*found)->credentials);
  if ((*found)->yields_to_pushes && is_connected(one_version_) && !replaces(**found, *one_version_))
    throw Error("a push is in progress");
  const Shared session = std::move(*found);
  idle_.erase(found);
  ended.push_back(disconnect(one_version_));
  if (session->credentials.claims()) {
    ended.push_back(disconnect(trainer_));
    set_holder(session->credentials);
  }
  (session->credentials.is_trainer() ? trainer_ : one_version_) = session;
}

void Sessions::set_holder(const Credentials& credentials) {
  double started = credentials.started;
  if (holder_.incarnation == credentials.incarnation) {
    started = std::max(
        started, holder_.started);  // a start time translated to this clock can only err early
  } else if (!holder_.incarnation.empty()) {
    fenced_.push_back(holder_.incarnation);
    if (fenced_.size() > kMostFenced) fenced_.pop_front();
    log::info("the trainer ", credentials.incarnation, " takes over from ", holder_.incarnation);
  }
  holder_ = {credentials.incarnation, started, credentials.run_id};
}

void Sessions::take_over(const Credentials& credentials) {
  std::vector<Shared> ended;
  const std::lock_guard lock(mutex_);
  check(credentials);
  if (holder_.incarnation == credentials.incarnation) return;
  ended = {disconnect(trainer_), disconnect(one_version_)};
  set_holder(credentials);
}

void Sessions::leave(const std::string& incarnation, const std::string& run_id) {
  const std::lock_guard lock(mutex_);
  const bool ends_run = !run_id.empty() && run_id == holder_.run_id && !is_holder_connected() &&
                        std::ranges::find(fenced_, incarnation) == fenced_.end();
  if (holder_.incarnation == incarnation || ends_run)
    holder_ = {holder_.incarnation, holder_.started, "", true};
}

TrainerClaim Sessions::holder() const {
  const std::lock_guard lock(mutex_);
  return holder_;
}

std::vector<std::string> Sessions::fenced(size_t most) const {
  const std::lock_guard lock(mutex_);
  return {fenced_.end() - static_cast<ptrdiff_t>(std::min(most, fenced_.size())), fenced_.end()};
}

void Sessions::release() {
  std::unique_lock lock(mutex_);
  const Shared trainer = trainer_;
  lock.unlock();
  if (!trainer) return;
  trainer->data_receiver->release();
  trainer->peers->release();
}

Sessions::Shared Sessions::connected_with(const std::string& key) const {
  if (trainer_ && trainer_->key == key) return trainer_;
  if (one_version_ && one_version_->key == key) return one_version_;
  const auto found = std::ranges::find(idle_, key, &Session::key);
  return found == idle_.end() ? nullptr : *found;
}

std::shared_ptr<Session> Sessions::find(const SessionId& id) const {
  const std::lock_guard lock(mutex_);
  require_unfenced(id.incarnation);
  if (Shared session = connected_with(id.key)) return session;
  throw Error(closed_ ? "the receiver was closed"
                      : "the session has ended, as after a restart of the engine");
}

bool Sessions::has(const std::string& key) const {
  const std::lock_guard lock(mutex_);
  return connected_with(key) != nullptr;
}

void Sessions::end(const std::string& key) {
  std::vector<Shared> ended;
  const std::lock_guard lock(mutex_);
  if (trainer_ && trainer_->key == key) ended.push_back(disconnect(trainer_));
  if (one_version_ && one_version_->key == key) ended.push_back(disconnect(one_version_));
  disconnect_if(idle_, ended, [&](const Session& each) { return each.key == key; });
}

void Sessions::close() {
  std::vector<Shared> ended;
  const std::lock_guard lock(mutex_);
  closed_ = true;
  offered_.clear();
  ended = {disconnect(trainer_), disconnect(one_version_)};
  disconnect_if(idle_, ended, [](const Session& /*each*/) { return true; });
}

bool Sessions::is_holder_connected() const {
  return is_connected(trainer_) || std::ranges::any_of(idle_, [&](const Shared& each) {
           return each->credentials.is_trainer() &&
                  each->credentials.incarnation == holder_.incarnation && is_connected(each);
         });
}

bool Sessions::has_live_trainer() const {
  const std::lock_guard lock(mutex_);
  return is_holder_connected();
}

std::string_view Sessions::link_of(const std::string& sender) const {
  const auto is_its_link = [&](const Shared& each) {
    return is_connected(each) && each->credentials.is_trainer() &&
           each->credentials.sender == sender;
  };
  const std::lock_guard lock(mutex_);
  if (is_its_link(trainer_)) return "active";
  return std::ranges::any_of(idle_, is_its_link) ? "idle" : "none";
}

}  // namespace weightsync::server_side
