#include "trainer_side/capture/full_tensors.h"

namespace weightsync::trainer_side {
namespace {

// Gather buffers are small, because an engine in the trainer's process leaves little free memory,
// and more rounds on the socket group cost little.
constexpr int64_t kGatherBufferBytes = 1 << 20;

// Returns "model.layers.0.self_attn" for "model.layers.0.self_attn.q_proj.weight".
std::string_view grandparent_of(std::string_view name) {
  for (int i = 0; i < 2; ++i) {
    const size_t dot = name.rfind('.');
    name = name.substr(0, dot == std::string_view::npos ? 0 : dot);
  }
  return name;
}

GlobalModelCache described(Group& group, const ModelSource& source) {
  GlobalModelCache cache;
  cache.open_call(group, {.call = CallHeader::kFullTensors}, source);
  return cache;
}

}  // namespace

bool are_siblings(const TensorInfo& a, const TensorInfo& b) {
  return !grandparent_of(a.name()).empty() && grandparent_of(a.name()) == grandparent_of(b.name());
}

FullTensors::FullTensors(Group& group, const ModelSource& source, const Encoding& encoding)
    : group_(group),
      own_(described(group, source)),
      global_(own_.global()),
      assignment_(global_.model, global_.positions, ShardAssignment::kCapturedByAll),
      schema_(own_schema(global_.model, encoding)),
      capturer_(group),
      gpu_capturer_(group, group) {
  own_.compare_replicas(group);
}

FullTensors::FullTensors(Group& group, Group& trainer, const GlobalModel& global,
                         SharedSchema schema)
    : group_(group),
      global_(global),
      assignment_(global_.model, global_.positions, ShardAssignment::kCapturedByAll),
      schema_(std::move(schema)),
      capturer_(group, kGatherBufferBytes, kGatherBufferBytes),
      gpu_capturer_(group, trainer) {}

std::vector<size_t> FullTensors::buckets(const BucketLimits& limits) const {
  std::vector<size_t> cuts;  // where a bucket may end
  std::vector<int64_t> sizes;
  size_t begin = 0;
  for (const auto& [source, end] : schema_->boundaries) {
    if (end == begin || (limits.keeps_siblings && end < manifest().size() &&
                         are_siblings(manifest()[end - 1], manifest()[end]))) {
      continue;
    }
    cuts.push_back(end);
    for (sizes.push_back(0); begin < end; ++begin) sizes.back() += manifest()[begin].bytes();
  }
  std::vector<size_t> ends = bucket_ends(sizes, limits.bytes);
  for (size_t& end : ends) end = cuts[end - 1];
  return ends;
}

CapturePlan FullTensors::plan_of(int rank, size_t first, std::span<const int64_t> places) const {
  const auto boundary_at = [&](size_t target) {
    const auto found =
        std::ranges::lower_bound(schema_->boundaries, target, {}, &VersionSchema::Boundary::target);
    if (found == schema_->boundaries.end() || found->target != target)
      throw Error("these tensors are not a whole bucket");
    return *found;
  };
  return plan_within(global_.model, schema_, assignment_, rank, boundary_at(first),
                     boundary_at(first + places.size()), places);
}

void FullTensors::add_parts(const CapturePlan& plan,
                            std::vector<std::span<std::byte>>& parts) const {
  for (size_t i = 0; i < plan.regions.size(); ++i) {
    if (assignment_.captured_by_all(plan.begin.source + i)) continue;
    for (const CopyRegion& region : plan.regions[i]) {
      const int64_t size = size_of(manifest()[region.output.tensor].dtype);
      for (int64_t line = 0; line < region.output.lines; ++line) {
        parts.emplace_back(std::bit_cast<std::byte*>(region.output.line(line, size).at),
                           region.output.length * size);
      }
    }
  }
}

// Each rank captures its own shards straight into `outs`, and then the ranks gather the rest. The
// plans use absolute addresses as offsets, so their origin is null.
void FullTensors::fill(size_t first, std::span<std::byte* const> outs, gpu::Handle stream,
                       Deadline deadline) {
  std::vector<int64_t> addresses;
  for (std::byte* out : outs) addresses.push_back(std::bit_cast<int64_t>(out));
  const CapturePlan plan = plan_of(group_.rank(), first, addresses);
  ChunkedGather::Parts parts(group_.size());
  for (int rank = 0; rank < group_.size(); ++rank)
    add_parts(plan_of(rank, first, addresses), parts[rank]);
  if (global_.model.device.is_gpu()) {
    gpu::Stream queue(global_.model.device.index, stream);
    const auto captured = gpu_capturer_
                              .capture(gpu_capturer_.compile(global_.model, assignment_, plan),
                                       nullptr, queue, stats_)
                              .failure;
    const auto exchanged = gpu_capturer_.exchange().complete(parts, queue);
    return group_.run_on_all([&] {
      if (captured || exchanged) std::rethrow_exception(captured ? captured : exchanged);
      queue.drain(deadline);
    });
  }
  const CpuCapturer::Result result =
      capturer_.capture(capturer_.compile(global_.model, assignment_, plan), nullptr);
  group_.run_on_all([&] {
    if (result.failure) std::rethrow_exception(result.failure);
  });
  capturer_.exchange().complete(parts);
}

}  // namespace weightsync::trainer_side
