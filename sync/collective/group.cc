#include "sync/collective/group.h"

#include <cstring>

namespace weightsync {

Json Group::broadcast_result(const std::function<Json()>& step) {
  struct Answer {
    int64_t size;
    int64_t failed;
  };
  std::string text;
  bool failed = false;
  try {
    if (const Json result = step(); !result.is_null()) text = dump_json(result);
  } catch (const std::exception& error) {
    text = dump_json(error_json(error));
    failed = true;
  }
  const std::vector<Answer> answers = gather(Answer{std::ssize(text), failed ? 1 : 0});
  auto sender = std::ranges::find(answers, 1, &Answer::failed);
  if (sender == answers.end())
    sender = std::ranges::find_if(answers, [](const Answer& answer) { return answer.size > 0; });
  if (sender == answers.end()) return nullptr;

  // The other ranks contribute zeros, which makes the sum a broadcast.
  std::vector<int64_t> words((sender->size + 7) / 8);
  if (sender - answers.begin() == rank_) std::memcpy(words.data(), text.data(), text.size());
  sum(words);
  Json result =
      parse_json({reinterpret_cast<const char*>(words.data()), static_cast<size_t>(sender->size)},
                 "a rank's answer");
  if (sender->failed != 0) throw error_in(result);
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
