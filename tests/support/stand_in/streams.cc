// The stand-in's CUDA streams and events.
#include <atomic>
#include <condition_variable>
#include <deque>
#include <future>
#include <iostream>
#include <map>
#include <thread>

#include "tests/support/gpus.h"
#include "tests/support/stand_in/stand_in.h"

namespace weightsync {
namespace {

struct Queue {
  int device = 0;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> work;  // an empty one ends the thread
  std::atomic<bool> launch_pending = false;

  void push(std::function<void()> step) {
    const std::lock_guard lock(mutex);
    work.push_back(std::move(step));
    changed.notify_all();
  }

  void run() {
    while (true) {
      std::unique_lock lock(mutex);
      changed.wait(lock, [&] { return !work.empty(); });
      const std::function<void()> step = std::move(work.front());
      work.pop_front();
      lock.unlock();
      if (!step) return;
      std::this_thread::sleep_for(std::chrono::microseconds(100));
      step();
    }
  }

  std::shared_future<void> mark() {
    auto reached = std::make_shared<std::promise<void>>();
    const std::shared_future<void> future = reached->get_future();
    push([reached] { reached->set_value(); });
    return future;
  }
};

using Marks = std::vector<std::shared_future<void>>;

struct Streams {
  std::mutex mutex;
  std::map<gpu::Handle, std::shared_ptr<Queue>> open;
  std::atomic<int64_t> calls_until_failure = 0;
  std::atomic<bool> has_failed = false;
};

Streams& streams() {
  static auto& one = *new Streams;  // their threads may outlive `main`
  return one;
}

std::shared_ptr<Queue> queue_of(gpu::Handle stream) {
  const std::lock_guard lock(streams().mutex);
  const auto found = streams().open.find(stream);
  if (found == streams().open.end()) stand_in::breach("a stream was used after its end");
  return found->second;
}

std::shared_ptr<Queue> usable_queue(gpu::Handle stream) {
  std::shared_ptr<Queue> queue = queue_of(stream);
  if (queue->launch_pending) stand_in::breach("a stream was used while NCCL was in progress on it");
  return queue;
}

}  // namespace

bool stand_in::fail_call(int64_t nth) {
  streams().calls_until_failure = nth;
  return streams().has_failed.exchange(false);
}

void stand_in::may_fail(std::string_view call) {
  if (--streams().calls_until_failure != 0) return;
  streams().has_failed = true;
  throw gpu::Failure(cat("the stand-in was told to fail, and cannot ", call));
}

void stand_in::breach(std::string_view rule) {
  std::cerr << "stand-in: " << rule << '\n';
  std::abort();
}

void stand_in::enqueue(gpu::Handle stream, std::function<void()> work) {
  usable_queue(stream)->push(std::move(work));
}

void stand_in::set_launch_pending(gpu::Handle stream, bool pending) {
  queue_of(stream)->launch_pending = pending;
}

std::shared_ptr<void> gpus::stall(gpu::Stream& stream) {
  auto release = std::make_shared<std::promise<void>>();
  stand_in::enqueue(stream.use(), [released = release->get_future().share()] { released.wait(); });
  return release;
}

namespace gpu::driver {

Current::Current(int /*device*/) {
  stand_in::may_fail("use the card");
}

Current::~Current() {
  capture_mode_ = 0;
}

void require() {}

std::string gpu_uuid(int device) {
  return Hasher().add(device).hex();
}

Handle create_stream(int device) {
  stand_in::may_fail("create a stream");
  auto queue = std::make_shared<Queue>();
  queue->device = device;
  std::thread([queue] { queue->run(); }).detach();
  const std::lock_guard lock(streams().mutex);
  return (streams().open[queue.get()] = queue).get();
}

void destroy_stream(int /*device*/, Handle stream) noexcept {
  const std::lock_guard lock(streams().mutex);
  streams().open.extract(stream).mapped()->push(nullptr);
}

Handle record(int device, Handle stream) {
  stand_in::may_fail("record an event");
  const std::shared_ptr<Queue> queue = usable_queue(stream);
  if (queue->device != device) stand_in::breach("an event was recorded on another card's stream");
  return new Marks{queue->mark()};
}

Handle record_all(int device) {
  stand_in::may_fail("record an event");
  auto* marks = new Marks;
  const std::lock_guard lock(streams().mutex);
  for (const auto& [handle, queue] : streams().open) {
    if (queue->device == device) marks->push_back(queue->mark());
  }
  return marks;
}

bool is_complete(int /*device*/, Handle event) {
  const bool happened = std::ranges::all_of(*static_cast<Marks*>(event), [](const auto& mark) {
    return mark.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  });
  if (happened) stand_in::may_fail("finish its work");
  return happened;
}

void destroy_event(int /*device*/, Handle event) noexcept {
  delete static_cast<Marks*>(event);
}

void wait_for(int /*device*/, Handle stream, Handle event) {
  stand_in::may_fail("order streams");
  stand_in::enqueue(stream, [marks = *static_cast<Marks*>(event)] {
    for (const auto& mark : marks) mark.wait();
  });
}

}  // namespace gpu::driver
}  // namespace weightsync
