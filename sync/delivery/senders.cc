#include "sync/delivery/senders.h"

#include "sync/base/in_parallel.h"

namespace weightsync {
namespace {

constexpr size_t kMostSendingThreads = 8;

// Throws the first failure. A fault of our own devices takes priority, as no engine can report it.
void throw_first(const std::vector<std::exception_ptr>& failures) {
  std::exception_ptr first;
  for (const std::exception_ptr& failure : failures) {
    try {
      if (failure) std::rethrow_exception(failure);
    } catch (const DeviceFailure&) {
      throw;
    } catch (const std::exception&) {
      if (!first) first = failure;
    }
  }
  if (first) std::rethrow_exception(first);
}

}  // namespace

void WorkerSenders::share_threads(const Transport& transport, int rank, int ranks) {
  most_threads_ = transport.sends_by_kernel ? 1 : kMostSendingThreads;
  if (senders_.size() > most_threads_) first_ = senders_.size() * rank / ranks;
}

std::vector<std::exception_ptr> WorkerSenders::on_each(
    const std::function<void(Sender&)>& step) const {
  return in_parallel(
      senders_.size(), [&](size_t i) { step(*senders_[(first_ + i) % senders_.size()]); },
      most_threads_);
}

void WorkerSenders::join(Deadline deadline) {
  throw_first(on_each([&](Sender& sender) { sender.join(deadline); }));
}

void WorkerSenders::start(std::vector<Shipment> shipments, Deadline deadline) {
  not_started_.clear();
  for (size_t i = 0; i < senders_.size(); ++i) {
    try {
      senders_[i]->start(std::move(shipments[i]), deadline);
    } catch (const Error&) {
      not_started_.push_back(std::current_exception());
      senders_[i]->abort();
    }
  }
}

void WorkerSenders::finish(Deadline deadline) {
  const auto failures = on_each([&](Sender& sender) { sender.finish(deadline); });
  throw_first(not_started_);
  throw_first(failures);
}

double WorkerSenders::seconds_taken() const {
  double longest = 0;
  double total = 0;
  for (const auto& sender : senders_) {
    longest = std::max(longest, sender->seconds_taken());
    total += sender->seconds_taken();
  }
  return std::max(longest, total / static_cast<double>(most_threads_));
}

bool WorkerSenders::connected() const {
  return !empty() && std::ranges::all_of(senders_, &Sender::connected);
}

void WorkerSenders::abort() {
  for (const auto& sender : senders_) sender->abort();
}

}  // namespace weightsync
