// Plans a trillion-parameter mixture of experts, from 256 ranks to 128 workers, with no data.
#include <sys/resource.h>

#include <iomanip>
#include <iostream>
#include <numeric>

#include "bench/workload.h"
#include "kernels/cpu/parallel.h"
#include "sync/delivery/handshake.h"
#include "sync/delivery/send_plan.h"
#include "trainer_side/plan/capture_plan.h"

namespace weightsync::trainer_side {
namespace {

constexpr int kRanks = 256;
constexpr int kWorkers = 128;

int64_t load_of(const Model& model, const SharedSchema& schema, const ShardAssignment& assignment,
                const PlannedEngine& engine, int rank) {
  const CapturePlan capture_plan = plan_for_snapshot(model, schema, assignment, rank, false);
  int64_t bytes = 0;
  for (size_t worker = 0; worker < engine.layout.size(); ++worker) {
    for (const Chunk& chunk : chunks_for(engine, worker, capture_plan.outputs)) bytes += chunk.size;
  }
  return bytes;
}

void run() {
  const Workload workload = Workload::mixture_of_experts(kRanks, kWorkers, false);
  const Model& model = workload.model;
  const std::string answer = dump_json(SlotsAnswer{workload.slots, workload.layout});
  std::vector<Positions> positions(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) positions[rank][0] = rank;

  const Clock::time_point start = Clock::now();
  SlotsAnswer slots = parse_json(answer, "the slots");
  PlannedEngine engine = engine_in(slots, "the engine");
  model.schema_key();
  const SharedSchema schema = schema_for(model, std::array{&engine}, {});
  const ShardAssignment assignment(model, positions, ShardAssignment::kSpreadOverRanks);
  load_of(model, schema, assignment, engine, 0);
  const double seconds = seconds_since(start);
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);

  std::vector<int64_t> loads(kRanks);
  cpu::parallel_for(cpu::thread_share(), kRanks, [&](int64_t rank) {
    loads[rank] = load_of(model, schema, assignment, engine, static_cast<int>(rank));
  });
  const int64_t total = std::reduce(loads.begin(), loads.end());
  if (total != payload_of(engine)) throw Error("the ranks' chunks do not add up to the slots");
  double parameters = 0;
  for (const TensorInfo& info : workload.slots) parameters += static_cast<double>(info.count());
  std::cout << std::fixed << std::setprecision(2) << parameters / 1e12 << " T parameters in "
            << model.tensors.size() << " tensors, from " << kRanks << " ranks to " << kWorkers
            << " workers\n\n| a rank's time | its peak memory | the list of slots | the highest "
               "load, of the mean |\n|---|---|---|---|\n| "
            << seconds << " s | " << usage.ru_maxrss * 1024 / 1'000'000 << " MB | "
            << answer.size() / 1'000'000 << " MB | " << std::setprecision(3)
            << static_cast<double>(std::ranges::max(loads) * kRanks) / static_cast<double>(total)
            << " |\n";
}

}  // namespace
}  // namespace weightsync::trainer_side

int main() {
  try {
    weightsync::trainer_side::run();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
