// Runs the real publisher and the real receiver at a cluster's scale, on tiny tensors over `tcp`,
// and counts what a steady version costs a rank. Each rank and each worker is a process.
//
// Usage: weightsync_scale_bench [WORKERS [RANKS...]]. With WORKERS alone it runs only the mixture
// of experts, and with RANKS only the dense model.
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <iomanip>
#include <iostream>

#include "bench/process_costs.h"
#include "bench/workload.h"
#include "server_side/receiver.h"
#include "sync/base/host_memory.h"
#include "sync/net/address.h"
#include "tests/support/stand_in/process_group.h"
#include "trainer_side/publisher.h"

namespace weightsync::trainer_side {
namespace {

constexpr int kMostRanks = 1024;
constexpr int kFirstSteadyStep = 3;
constexpr int kSteadySteps = 3;
constexpr int kLastStep = kFirstSteadyStep + kSteadySteps - 1;
constexpr double kTimeout = 600;  // hundreds of processes share a few cores

struct RankCosts {
  Traffic traffic;  // of one steady version
  double cpu_seconds = 0;
  int64_t descriptors = 0;
  int64_t threads = 0;
  int64_t new_threads = 0;  // those that the steady versions have left behind
  int64_t peak_memory = 0;

  int64_t control_bytes() const { return traffic.collective_bytes + traffic.call_bytes; }
};

struct Board {
  ForkedGroup::Meeting meeting;
  std::array<char, 100> url{};
  std::atomic<bool> is_listening = false;
  std::atomic<int> finished_ranks = 0;
  std::array<RankCosts, kMostRanks> costs{};
};

void await_condition(const std::function<bool()>& condition) {
  for (const Deadline deadline = after(3 * kTimeout); !condition();) {
    if (Clock::now() >= deadline) throw Error("timed out");
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
}

void run_worker(const Workload& workload, int ranks, int worker, const std::string& name,
                Board& board) {
  server_side::SlotRegions declared;
  Manifest slices;
  for (const auto& [tensor, region] : workload.layout[worker]) {
    slices.emplace_back(declared.tensors.emplace_back(workload.slots[tensor])).shape =
        region.extents;
    declared.regions.push_back(region);
  }
  const auto buffer = server_side::WeightBuffer::allocate(slices);
  server_side::SharedViews views = server_side::share_views(buffer->views(slices));
  ReceiverOptions options{.listen = "127.0.0.1:0"};
  options.workers = {worker, static_cast<int>(workload.layout.size()), name, kTimeout};
  server_side::Receiver receiver(
      [&] {
        return server_side::EngineModel{declared,
                                        {.locate = [&](bool /*is_paused*/) { return views; }}};
      },
      options);
  if (worker == 0) {
    receiver.url().copy(board.url.data(), board.url.size() - 1);
    board.is_listening = true;
  }
  await_condition([&] { return board.finished_ranks == ranks; });
  for (const TensorView& view : *views) {
    for (int64_t i = 0; i < view.count(); ++i) {
      if (scalar::load(view.data, view.dtype, i) != kLastStep) throw Error("a slot is wrong");
    }
  }
}

// Returns this rank's shards, which lie in `values`.
Model shards_of(Model model, int rank, std::vector<float>& values) {
  model.positions[0] = rank;
  size_t total = 0;
  for (ModelTensor& tensor : model.tensors) {
    const int64_t count = tensor.sharding.held(tensor.info.shape, model.positions).count;
    tensor.view = TensorView::contiguous(nullptr, DType::kF32, {count});
    total += count;
  }
  values.resize(total);
  for (float* next = values.data(); ModelTensor& tensor : model.tensors)
    tensor.view.data =
        reinterpret_cast<std::byte*>(std::exchange(next, next + tensor.view.count()));
  return model;
}

void run_rank(const std::function<Workload()>& workload, int rank, int ranks, Board& board) {
  std::vector<float> values;
  ModelSource describe = [&] { return shards_of(workload().model, rank, values); };
  describe.refresh = [] { return AddressUpdate(); };
  await_condition([&] { return board.is_listening.load(); });
  const std::string url = board.url.data();
  set_control_port(std::stoi(url.substr(url.rfind(':') + 1)));
  const auto group = std::make_shared<ForkedGroup>(rank, ranks, board.meeting);
  Publisher publisher(group, describe,
                      {.urls = {url},
                       .transport = "tcp",
                       .delta = false,
                       .timeout = kTimeout,
                       .connect_timeout = kTimeout});
  const auto publish = [&](int first, int end) {
    for (int step = first; step < end; ++step) {
      std::ranges::fill(values, static_cast<float>(step));
      publisher.publish(describe, step, false)->wait(Update::kUntilAll, after(kTimeout)).value();
    }
    group->barrier();
  };
  publish(1, kFirstSteadyStep);
  const Traffic before = traffic();
  const double start = cpu_seconds();
  const std::set<std::string> old_threads = names_in("/proc/self/task");
  group->barrier();
  publish(kFirstSteadyStep, kLastStep + 1);
  const Traffic now = traffic();
  const auto each = [&](int64_t Traffic::* field) {
    return (now.*field - before.*field) / kSteadySteps;
  };
  const std::set<std::string> threads = names_in("/proc/self/task");
  board.costs.at(rank) = {
      {each(&Traffic::collective_bytes), each(&Traffic::rounds), each(&Traffic::call_bytes),
       each(&Traffic::data_bytes)},
      (cpu_seconds() - start) / kSteadySteps,
      std::ssize(names_in("/proc/self/fd")),
      std::ssize(threads),
      std::ranges::count_if(threads,
                            [&](const std::string& id) { return !old_threads.contains(id); }),
      peak_memory()};
  group->barrier();
  publisher.close(true);
  ++board.finished_ranks;
}

void start_process(const std::function<void()>& body) {
  const pid_t child = fork();
  if (child < 0) throw system_failure("cannot fork");
  if (child > 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    body();
    _exit(0);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    _exit(1);
  }
}

// The ranks are forked before the workload is made, so that their memory is all their own.
std::span<const RankCosts> simulate(const std::function<Workload()>& workload, int ranks) {
  trim_heap();  // of the last workload
  auto& board = shared_with_children<Board>();
  board.meeting.open(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    start_process([&] { run_rank(workload, rank, ranks, board); });
  const Workload whole = workload();
  const std::string name = random_key();
  for (int worker = 0; worker < std::ssize(whole.layout); ++worker)
    start_process([&] { run_worker(whole, ranks, worker, name, board); });
  for (int status = 0; wait(&status) > 0;) {
    if (status != 0) throw Error("a rank or a worker has failed");
  }
  return std::span(board.costs).first(ranks);
}

void print_row(const std::string& model, std::span<const RankCosts> costs) {
  const auto most = [&](const auto& field) {
    return std::invoke(field, std::ranges::max(costs, {}, field));
  };
  std::cout << "| " << model << " | " << costs.size() << " | " << most(&RankCosts::control_bytes)
            << " | " << most([](const RankCosts& each) { return each.traffic.data_bytes; }) << " | "
            << costs.back().traffic.rounds << " | " << most(&RankCosts::descriptors) << " | "
            << most(&RankCosts::threads) << " | " << most(&RankCosts::new_threads) << " | "
            << std::lround(most(&RankCosts::cpu_seconds) * 1000) << " ms | "
            << most(&RankCosts::peak_memory) / 1'000'000 << " MB |\n"
            << std::flush;
}

void run(std::span<char*> arguments) {
  const int workers = arguments.empty() ? 128 : std::stoi(arguments[0]);
  std::vector<int> sizes{16, 64, 256};
  if (!arguments.empty()) sizes.clear();
  for (size_t i = 1; i < arguments.size(); ++i) sizes.push_back(std::stoi(arguments[i]));
  if (workers < 1 || 128 % workers != 0) throw Error("the number of workers must divide 128");
  if (std::ranges::any_of(sizes, [](int ranks) { return ranks < 1 || ranks > kMostRanks; }))
    throw Error(cat("there must be 1 to ", kMostRanks, " ranks"));
  std::cout << "One steady version to " << workers
            << " workers. Each figure is that of the busiest rank.\n\n"
            << "| tensors | ranks | control bytes | bytes of weights and frames | rounds | "
               "descriptors | threads | new threads | CPU time | peak memory |\n"
               "|---|---|---|---|---|---|---|---|---|---|\n"
            << std::flush;
  // With 7 ranks, a rank has a parent and two children, and a part of every tensor, as among 256.
  if (sizes.empty() || arguments.empty())
    print_row("140,973",
              simulate([&] { return Workload::mixture_of_experts(7, workers, true); }, 7));
  for (const int ranks : sizes)
    print_row("723", simulate([&] { return Workload::dense(ranks, workers); }, ranks));
}

}  // namespace
}  // namespace weightsync::trainer_side

int main(int count, char** arguments) {
  try {
    weightsync::trainer_side::run(std::span(arguments, count).subspan(1));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
