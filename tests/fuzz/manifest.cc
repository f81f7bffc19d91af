// Fuzzes how a trainer parses an engine's answer to `slots` and plans for it.
#include "sync/delivery/handshake.h"
#include "sync/delivery/send_plan.h"
#include "tests/fuzz/fuzz.h"
#include "trainer_side/plan/capture_plan.h"

namespace weightsync {

void fuzz(std::string_view input) {
  using namespace trainer_side;
  const Control control = [&](auto&&... /*call*/) { return parse_json(input, "the answer"); };
  SlotsAnswer slots = ask(control, calls::kSlots, {}, after(5));
  PlannedEngine engine = engine_in(slots, "the engine");
  Model model;
  for (const TensorInfo& info : engine.tensors) {
    if (info.count() > 1 << 16) return;  // no trainer's model would fit
    model.tensors.push_back({{.info = info}});
  }
  const SharedSchema schema = schema_for(model, std::array{&engine}, {});
  const CapturePlan capture_plan = plan_for_snapshot(
      model, schema, ShardAssignment(model, {{}}, ShardAssignment::kSpreadOverRanks), 0, false);
  for (size_t worker = 0; worker < engine.layout.size(); ++worker) {
    for (const Chunk& chunk : chunks_for(engine, worker, capture_plan.outputs)) {
      if (!chunk.lies_within(capture_plan.min_offsets.back())) std::abort();
    }
  }
}

}  // namespace weightsync
