// A trainer or an engine for the chaos suite, which talks to it in lines.
//   engine SWAP LISTEN DATA_PORT         check | hold
//   engine SWAP LISTEN DATA_PORT RANK COUNT ADDRESS    check | hold | pin
//   trainer TRANSPORT REQUIRE TIMEOUT URL...    publish STEP | hold STEP
// After `hold`, it says "held" in the midst of its next swap or capture, and waits for a byte on
// the descriptor in GO. `pin` does that at once, with a pin open. If SPARSE is set, few words
// change, and versions travel as deltas. If FAN_OUT is set, the engines form a chain.
#include <sys/mman.h>

#include <csignal>
#include <iostream>

#include "sync/base/log.h"
#include "tests/server_side/engine.h"
#include "tests/trainer_side/ranks.h"
#include "trainer_side/publisher.h"

namespace weightsync::trainer_side {
namespace {

constexpr int kRanks = 2;
constexpr int64_t kWords = 128 << 10;  // of each tensor
constexpr int kTensors = 3;
constexpr size_t kPage = 4096;

Manifest tensors() {
  Manifest manifest;
  for (int i = 0; i < kTensors; ++i) manifest.push_back({{cat("t", i)}, {kWords}, DType::kBF16});
  return manifest;
}

bool is_sparse = false;
bool fans_out = false;

// From step to step every word differs, or one in 64.
uint16_t word_of(int64_t step, int tensor, int64_t index) {
  const int64_t mixed = step + 131 * tensor + 7 * index + index / 1021;
  return 0x3000 + (is_sparse ? mixed / 64 : mixed) % 0x1000;
}

void say(const std::string& line) {
  const std::string whole = line + "\n";
  if (write(STDOUT_FILENO, whole.data(), whole.size()) < 0) _exit(1);
}

int go = -1;
void* guarded_page = nullptr;

void hold() {
  char unused = 0;
  if (write(STDOUT_FILENO, "held\n", 5) < 0 || read(go, &unused, 1) < 0) _exit(1);
}

// Returns the served step, or why none is served. Ends the process if a byte is wrong.
std::string read_once(server_side::TestEngine& engine, int64_t first, bool holds = false) {
  std::unique_ptr<server_side::Pin> pin;
  try {
    pin = engine.receiver.pin();
  } catch (const Error&) {
    return "broken";
  }
  if (holds) hold();
  const std::optional<Version>& version = pin->version();
  for (int tensor = 0; tensor < kTensors; ++tensor) {
    const auto* words = reinterpret_cast<const uint16_t*>(engine.views[tensor].data);
    for (int64_t i = 0; i < engine.views[tensor].count(); ++i) {
      if (words[i] == (version ? word_of(version->step, tensor, first + i) : 0)) continue;
      say(cat("WRONG word ", i, " of t", tensor, " at step ", version.value_or(Version()).step));
      _exit(3);
    }
  }
  return version ? cat(version->step) : "none";
}

void run_engine(const std::vector<std::string>& words) {
  std::atomic<bool> holds = false;
  const Workers workers = words.size() == 4 ? Workers()
                                            : Workers{.rank = std::stoi(words.at(4)),
                                                      .count = std::stoi(words.at(5)),
                                                      .address = words.at(6)};
  const int64_t share = kWords / workers.count;
  const int64_t first = share * workers.rank;
  server_side::TestEngine engine({tensors(), std::vector(kTensors, Region{{first}, {share}})},
                                 Device(),
                                 {.listen = words.at(2),
                                  .data_port = std::stoi(words.at(3)),
                                  .swap = server_side::swap_mode_named(words.at(1)),
                                  .workers = workers,
                                  .on_commit = [&](int64_t /*step*/) {
                                    if (holds.exchange(false)) hold();
                                  }});
  // Workers must take the same pins, so only the suite makes their requests.
  const std::jthread client([&](const std::stop_token& stop) {
    for (; workers.count == 1 && !stop.stop_requested();
         std::this_thread::sleep_for(std::chrono::milliseconds(15)))
      read_once(engine, first);
  });
  say("ready");
  for (std::string line; std::getline(std::cin, line);) {
    if (line == "hold") holds = true;
    say(line == "hold" ? "holding" : read_once(engine, first, line == "pin"));
  }
}

// Protects a page, so that the capture faults on it and is held in the signal handler.
void guard(std::byte* page) {
  guarded_page = page;
  struct sigaction once{};
  once.sa_flags = SA_RESETHAND;
  once.sa_handler = [](int /*signal*/) {
    hold();
    mprotect(guarded_page, kPage, PROT_READ | PROT_WRITE);
  };
  sigaction(SIGSEGV, &once, nullptr);
  mprotect(page, kPage, PROT_NONE);
}

class Rank {
 public:
  Rank(const std::shared_ptr<Group>& group, const PublisherOptions& options)
      : rank_(group->rank()), publisher_(group, describe_, options) {}

  std::string publish(int64_t step, bool holds) {
    auto* words = reinterpret_cast<uint16_t*>(memory_->data());
    for (int64_t i = 0; i < kTensors * kShare; ++i)
      words[i] = word_of(step, static_cast<int>(i / kShare), rank_ * kShare + i % kShare);
    if (holds && rank_ == 0) guard(memory_->data() + 3 * kShare);
    const Report report =
        publisher_.publish(describe_, step, false)->wait(Update::kUntilAll, after(1e6)).value();
    return report.left_behind.empty() ? "ok" : "partly: " + report.left_behind.begin()->second;
  }

 private:
  static constexpr int64_t kShare = kWords / kRanks;

  int rank_;
  std::shared_ptr<Memory> memory_ = Mapping::anonymous(2 * kTensors * kShare);
  ModelSource describe_ = [this] {
    Model model{.positions = {rank_}};
    for (const TensorInfo& info : tensors()) {
      std::byte* data = memory_->data() + 2 * kShare * std::ssize(model.tensors);
      model.tensors.push_back({{.info = info,
                                .sharding = {.chunk = kShare},
                                .view = TensorView::contiguous(data, info.dtype, {kShare})}});
    }
    return model;
  };
  Publisher publisher_;
};

void run_trainer(const std::vector<std::string>& words) {
  const PublisherOptions options{.urls = {words.begin() + 4, words.end()},
                                 .transport = words.at(1),
                                 .require = Requirement::named(words.at(2)),
                                 .delta = is_sparse ? std::optional(true) : std::nullopt,
                                 .fan_out = fans_out,
                                 .token = Token::from(""),
                                 .timeout = std::stod(words.at(3)),
                                 .connect_timeout = std::stod(words.at(3))};
  on_ranks(kRanks, [&](Group& group, SocketGroup& /*socket_group*/) {
    const auto tell = [&](const std::function<std::string()>& step) {
      std::string outcome;
      const std::optional<Error> failure = failure_of([&] { outcome = step(); });
      group.barrier();
      if (group.rank() == 0) say(failure ? "failed: " + printable(failure->what()) : outcome);
    };
    std::optional<Rank> rank;
    tell([&] {
      rank.emplace(std::shared_ptr<Group>(std::shared_ptr<void>(), &group), options);
      return "ready";
    });
    while (rank) {
      std::string verb;
      int64_t step = -1;
      if (group.rank() == 0) std::cin >> verb >> step;
      step = group.gather(step).front();
      if (step <= 0) return;
      tell([&] { return rank->publish(step, verb == "hold"); });
    }
  });
}

}  // namespace
}  // namespace weightsync::trainer_side

int main(int argc, char** argv) {
  using namespace weightsync::trainer_side;
  try {
    const std::vector<std::string> words(argv + 1, argv + argc);
    const char* given = std::getenv("GO");  // NOLINT(concurrency-mt-unsafe): there is one thread
    is_sparse = std::getenv("SPARSE") != nullptr;  // NOLINT(concurrency-mt-unsafe)
    fans_out = std::getenv("FAN_OUT") != nullptr;  // NOLINT(concurrency-mt-unsafe)
    if (given != nullptr) go = std::stoi(given);
    words.at(0) == "engine" ? run_engine(words) : run_trainer(words);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
