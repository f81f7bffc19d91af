#include "sync/transport/mapped_snapshots.h"

#include "sync/base/error.h"

// Loans are released after the lock, because their attachments may be Python's.
namespace weightsync {
namespace {

constexpr uint64_t kMostPooled = 64;

struct Terms {
  uint64_t id;
  int64_t size;
  uint64_t pooled;  // how many ids follow
};

}  // namespace

void lend(Socket& socket, const Shipment& shipment, Deadline deadline) {
  const Snapshot& snapshot = *shipment.snapshot;
  const Terms terms{snapshot.id, snapshot.memory->size(), shipment.pooled.size()};
  socket.send(std::as_bytes(std::span(&terms, 1)), std::as_bytes(std::span(shipment.pooled)),
              deadline);
  socket.send_descriptor(snapshot.file, deadline);
}

std::shared_ptr<Loan> Loans::borrow(Socket& socket, const Map& map, Deadline deadline) {
  const auto [id, size, count] = socket.receive_value<Terms>(deadline);
  if (count > kMostPooled) throw Error("a frame was damaged or out of order");
  std::vector<uint64_t> pooled(count);
  socket.receive(std::as_writable_bytes(std::span(pooled)), deadline);
  Fd file = socket.receive_descriptor(deadline);

  std::vector<std::shared_ptr<Loan>> ended;
  const std::lock_guard lock(mutex_);
  for (auto at = loans_.begin(); at != loans_.end();) {
    const bool stays = at->first == id || std::ranges::find(pooled, at->first) != pooled.end();
    if (!stays) ended.push_back(at->second);
    at = stays ? std::next(at) : loans_.erase(at);
  }
  std::shared_ptr<Loan>& loan = loans_[id];
  if (loan && !*loan->is_detached) return loan;
  ended.push_back(loan);
  loan = std::make_shared<Loan>(Loan{map(file, size)});
  if (!loan->pages->device().is_gpu()) loan->file = std::make_shared<Fd>(std::move(file));
  return loan;
}

void Loans::clear() {
  decltype(loans_) ended;
  const std::lock_guard lock(mutex_);
  ended.swap(loans_);
}

}  // namespace weightsync
