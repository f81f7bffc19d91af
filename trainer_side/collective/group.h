// The seam to a set of ranks. Functions here are collective, unless they say otherwise.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "sync/base/json.h"
#include "sync/base/mapping.h"

namespace weightsync::trainer_side {

/// A collective itself failed, so the ranks may no longer be in step. Any other error that leaves a
/// collective function is thrown on all ranks alike.
class GroupError : public Error {
 public:
  using Error::Error;
};

class Group {
 public:
  Group(int rank, int size) : rank_(rank), size_(size) {}
  virtual ~Group() = default;
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// `mine` has one size on all ranks, and `all` room for each rank's, in order.
  virtual void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) = 0;
  /// Replaces each value with its sum over the ranks.
  virtual void sum(std::span<int64_t> values) = 0;
  /// Memory that all ranks see, or null on all of them if they can have none.
  virtual std::shared_ptr<Mapping> common_memory(int64_t /*size*/) { return nullptr; }

  /// Not collective: whether the collectives above wait for the work that the trainer has queued on
  /// its GPU.
  virtual bool waits_for_gpu() const { return false; }
  /// Not collective: the group's own memory on a GPU, in place of any that it gave before.
  virtual std::byte* gpu_buffer(int /*device*/, size_t /*size*/) {
    throw Error("this group cannot gather on a GPU");
  }
  /// Queues, on the trainer's stream, the gathering of `size` bytes from `at` in each rank's room
  /// to the start of all.
  virtual void all_gather_on_gpu(size_t /*at*/, size_t /*size*/) {}

  void barrier() { gather(std::byte{}); }

  template <typename T>
  std::vector<T> gather(const T& mine) {
    std::vector<T> all(size_);
    all_gather(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(all)));
    return all;
  }

  /// Runs `step` here. If it threw on any rank, the lowest one's error is thrown on all. Otherwise
  /// all get the lowest rank's result that is not null.
  Json ask(const std::function<Json()>& step);
  void agree(const std::function<void()>& step);
  /// Likewise, but all get every rank's result.
  std::vector<Json> poll(const std::function<Json()>& step);

 private:
  int rank_;
  int size_;
};

/// The group of a trainer that is one process.
class SingleRankGroup final : public Group {
 public:
  SingleRankGroup() : Group(0, 1) {}
  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) override {
    std::ranges::copy(mine, all.begin());
  }
  void sum(std::span<int64_t> /*values*/) override {}
};

/// Runs a collective step, and returns the error that all ranks got from it, if any.
std::optional<Error> failure_of(const std::function<void()>& step);

}  // namespace weightsync::trainer_side
