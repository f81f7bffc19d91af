// Runs the programs of examples/libtorch as real processes.
#include <gtest/gtest.h>
#include <httplib.h>

#include <filesystem>
#include <future>

#include "sync/base/json.h"
#include "tests/api/process.h"

namespace weightsync {
namespace {

using Logits = std::vector<float>;

TEST(LibTorchExample, EachReplyIsWhatTheTrainerComputedAtThatVersionAndTheCheckpointIsTheLast) {
  const std::string folder =
      std::filesystem::temp_directory_path() / cat("weightsync-example-", getpid());
  Process server({EXAMPLE_SERVER});
  const std::string url = server.read_line().value();
  const std::string receiver = server.read_line().value();
  const auto ask = [&] {
    const httplib::Result result = httplib::Client(url).Get("/logits/3");
    if (!result || result->status != 200) throw Error("a request failed");
    return Json::parse(result->body);
  };
  std::vector<Json> replies{ask()};
  std::atomic<bool> is_training = true;
  auto asking = std::async(std::launch::async, [&] {
    for (const Deadline deadline = after(100); is_training && Clock::now() < deadline;)
      replies.push_back(ask());
  });

  Process first({EXAMPLE_TRAINER, "0", "2", folder, receiver});
  Process second({EXAMPLE_TRAINER, "1", "2", folder, receiver});
  std::map<int, Logits> trained;
  while (const std::optional<std::string> line = first.read_line()) {
    const Json step = Json::parse(*line);
    trained[step["version"]] = step["logits"].get<Logits>();
  }
  is_training = false;
  asking.get();
  ASSERT_EQ(first.finish().first, 0);
  ASSERT_EQ(second.finish().first, 0);
  replies.push_back(ask());

  std::set<int> seen;
  for (const Json& reply : replies) {
    if (reply["version"].is_null()) continue;
    const Logits& expected = trained.at(*seen.insert(reply["version"].get<int>()).first);
    for (size_t i = 0; i < expected.size(); ++i)
      ASSERT_NEAR(reply["logits"][i].get<float>(), expected[i], 1e-3) << reply;
  }
  EXPECT_GT(seen.size(), 5) << "the swaps did not meet the requests";
  EXPECT_EQ(replies.back()["version"], 60);
  EXPECT_NE(std::ranges::max_element(trained[1]) - trained[1].begin(), 4);
  EXPECT_EQ(std::ranges::max_element(trained[60]) - trained[60].begin(), 4) << "it has not learnt";

  const auto [status, output] =
      Process({COMMAND, "verify", folder + "/step-60", receiver}).finish();
  EXPECT_EQ(status, 0) << output;
  EXPECT_TRUE(output.ends_with("intact, step 60 (3 tensors)\nequal\n")) << output;
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace weightsync
