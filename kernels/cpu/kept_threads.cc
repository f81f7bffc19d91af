#include "kernels/cpu/kept_threads.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <list>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

namespace weightsync {
namespace {

struct Assignment {
  std::function<void()> step;
  std::promise<void> done;
  cpu_set_t affinity{};
};

// What a kept thread shares with its owner. `mutex` guards the other members.
struct Mailbox {
  std::mutex mutex;
  std::condition_variable changed;
  std::optional<Assignment> next;
  bool is_busy = false;
  bool must_end = false;
};

void serve(const std::shared_ptr<Mailbox>& mailbox) {
  pthread_setname_np(pthread_self(), "weightsync-task");
  cpu_set_t affinity{};
  while (true) {
    std::unique_lock lock(mailbox->mutex);
    mailbox->changed.wait(lock, [&] { return mailbox->next || mailbox->must_end; });
    if (!mailbox->next) return;
    Assignment assignment = *std::exchange(mailbox->next, std::nullopt);
    lock.unlock();
    if (!CPU_EQUAL(&affinity, &assignment.affinity)) {
      affinity = assignment.affinity;
      sched_setaffinity(0, sizeof affinity, &affinity);
    }
    std::exception_ptr failure;
    try {
      assignment.step();
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    assignment.step = nullptr;
    // The thread is idle before the task is ready, so that the owner's next task can reuse it.
    lock.lock();
    mailbox->is_busy = false;
    lock.unlock();
    failure ? assignment.done.set_exception(std::move(failure)) : assignment.done.set_value();
  }
}

// A thread's own objects are destroyed before static ones, whose destructors may still start tasks.
thread_local bool owner_has_ended = false;

class OwnedThreads {
 public:
  ~OwnedThreads() {
    owner_has_ended = true;
    end(true);
  }

  void start(Assignment assignment) {
    forget_if_forked();
    auto idle = std::ranges::find_if(*threads_, [](const KeptThread& kept) {
      const std::lock_guard lock(kept.mailbox->mutex);
      return !kept.mailbox->is_busy;
    });
    if (idle == threads_->end()) {
      const auto mailbox = std::make_shared<Mailbox>();
      idle = threads_->insert(idle, {mailbox, std::thread(serve, mailbox)});
    }
    {
      const std::lock_guard lock(idle->mailbox->mutex);
      idle->mailbox->next = std::move(assignment);
      idle->mailbox->is_busy = true;
    }
    idle->mailbox->changed.notify_one();
  }

  // With `all`, a busy thread is told to end after its task.
  void end(bool all) {
    forget_if_forked();
    threads_->remove_if([&](KeptThread& kept) {
      std::unique_lock lock(kept.mailbox->mutex);
      const bool is_busy = kept.mailbox->is_busy;
      if (is_busy && !all) return false;
      kept.mailbox->must_end = true;
      lock.unlock();
      kept.mailbox->changed.notify_one();
      is_busy ? kept.thread.detach() : kept.thread.join();
      return true;
    });
  }

 private:
  struct KeptThread {
    std::shared_ptr<Mailbox> mailbox;
    std::thread thread;
  };

  // The threads do not exist in a forked child, and their locks may be held, so they are leaked.
  void forget_if_forked() {
    if (std::exchange(process_, getpid()) == getpid()) return;
    [[maybe_unused]] const auto* leaked = threads_.release();
    threads_ = std::make_unique<std::list<KeptThread>>();
  }

  pid_t process_ = getpid();
  std::unique_ptr<std::list<KeptThread>> threads_ = std::make_unique<std::list<KeptThread>>();
};

OwnedThreads& owned_threads() {
  thread_local OwnedThreads threads;
  return threads;
}

}  // namespace

Task::Task(std::function<void()> step) {
  Assignment assignment{std::move(step)};
  sched_getaffinity(0, sizeof assignment.affinity, &assignment.affinity);
  std::future<void>::operator=(assignment.done.get_future());
  if (owner_has_ended) {
    OwnedThreads().start(std::move(assignment));
  } else {
    owned_threads().start(std::move(assignment));
  }
}

Task& Task::operator=(Task&& other) noexcept {
  if (valid()) wait();
  std::future<void>::operator=(std::move(other));
  return *this;
}

Task::~Task() {
  if (valid()) wait();
}

void end_idle_threads() {
  if (!owner_has_ended) owned_threads().end(false);
}

}  // namespace weightsync
