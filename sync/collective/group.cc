#include "sync/collective/group.h"

#include <sched.h>

#include <cstring>

#include "kernels/cpu/parallel.h"
#include "sync/base/host_id.h"

namespace weightsync {

Group::RankResult Group::first_result(RankResult mine) {
  struct Summary {
    int64_t size;
    int64_t failed;
  };
  const std::vector<Summary> all = gather(Summary{std::ssize(mine.text), mine.is_failure ? 1 : 0});
  auto sender = std::ranges::find(all, 1, &Summary::failed);
  if (sender == all.end())
    sender = std::ranges::find_if(all, [](const Summary& each) { return each.size > 0; });
  if (sender == all.end()) return {};

  // The other ranks contribute zeros, which makes the sum a broadcast.
  std::vector<int64_t> words((sender->size + 7) / 8);
  if (sender - all.begin() == rank_) std::memcpy(words.data(), mine.text.data(), mine.text.size());
  sum(words);
  mine.text.assign(reinterpret_cast<const char*>(words.data()), sender->size);
  mine.is_failure = sender->failed != 0;
  return mine;
}

void Group::combine_bits(std::span<std::byte> bits) {
  std::vector<std::byte> all(bits.size() * size_);
  all_gather(bits, all);
  for (size_t i = 0; i < all.size(); ++i) bits[i % bits.size()] |= all[i];
}

void Group::max(std::span<int32_t> values) {
  constexpr size_t kMostGathered = 256 << 10;
  const size_t step = std::max<size_t>(kMostGathered / size_, 1);
  for (size_t first = 0; first < values.size(); first += step) {
    const std::span<int32_t> part = values.subspan(first, std::min(step, values.size() - first));
    std::vector<int32_t> all(part.size() * size_);
    all_gather(std::as_bytes(part), std::as_writable_bytes(std::span(all)));
    for (size_t i = 0; i < all.size(); ++i)
      part[i % part.size()] = std::max(part[i % part.size()], all[i]);
  }
}

int Group::thread_share() {
  if (core_sharers_ == 0) {
    struct Cores {
      HostId host = host_id();
      cpu_set_t allowed{};
    };
    Cores mine;
    sched_getaffinity(0, sizeof mine.allowed, &mine.allowed);
    const auto sharers = std::ranges::count_if(gather(mine), [&](Cores other) {
      CPU_AND(&other.allowed, &other.allowed, &mine.allowed);
      return other.host == mine.host && CPU_COUNT(&other.allowed) > 0;
    });
    core_sharers_ = std::max(1, static_cast<int>(sharers));
  }
  return cpu::thread_share(core_sharers_);
}

Json Group::broadcast_result(const std::function<Json()>& step) {
  RankResult answer;
  try {
    if (const Json result = step(); !result.is_null()) answer.text = dump_json(result);
  } catch (const std::exception& error) {
    answer = {dump_json(error_json(error)), true};
  }
  answer = first_result(std::move(answer));
  if (answer.text.empty()) return nullptr;
  Json result = parse_json(answer.text, "a rank's answer");
  if (answer.is_failure) throw error_in(result);
  return result;
}

void Group::run_on_all(const std::function<void()>& step) {
  broadcast_result([&] {
    step();
    return Json();
  });
}

std::vector<Json> Group::all_gather_json(const std::function<Json()>& step) {
  std::string mine;
  run_on_all([&] { mine = dump_json(step()); });
  const std::vector<size_t> sizes = gather(mine.size());
  mine.resize(std::ranges::max(sizes));
  std::string all(mine.size() * size_, ' ');
  all_gather(std::as_bytes(std::span(mine)), std::as_writable_bytes(std::span(all)));
  std::vector<Json> results;
  results.reserve(size_);
  for (int rank = 0; rank < size_; ++rank)
    results.push_back(parse_json({&all[rank * mine.size()], sizes[rank]}, "a rank's answer"));
  return results;
}

std::optional<Error> failure_of(const std::function<void()>& step) {
  try {
    step();
    return std::nullopt;
  } catch (const GroupError&) {
    throw;
  } catch (const Error& error) {
    return error;
  }
}

}  // namespace weightsync
