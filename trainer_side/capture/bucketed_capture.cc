#include "trainer_side/capture/bucketed_capture.h"

namespace weightsync::trainer_side {
namespace {

// Groups the segments between the schema's boundaries, of `sizes` bytes, into buckets of about
// `limit` bytes. A larger segment is split over several buckets, unless it has an FP8 tensor.
std::vector<Bucket> buckets_for(const VersionSchema& schema, const std::vector<int64_t>& sizes,
                                int64_t limit) {
  std::vector<Bucket> buckets;
  size_t first = 0;
  for (const size_t next : bucket_ends(sizes, limit)) {
    const auto& [begin, end] = std::tie(schema.boundaries[first], schema.boundaries[next]);
    const int64_t size = sizes[std::exchange(first, next)];
    bool is_whole = size <= limit;
    for (size_t target = begin.target; target < end.target; ++target)
      is_whole |= schema.has_scales(target);
    const int64_t parts = is_whole ? 1 : (size + limit - 1) / limit;
    for (int64_t part = 0; part < parts; ++part) buckets.push_back({begin, end, part, parts});
  }
  return buckets;
}

}  // namespace

void BucketedCapture::clear() {
  layout_.clear();
  compiled_for_ = 0;
  compiled_.clear();
  plans_.clear();
  bucket_.reset();
}

void BucketedCapture::plan_buckets(const Model& model, const ShardAssignment& assignment,
                                   const SharedSchema& schema, Placement placement) {
  clear();
  const auto plan_of = [&](const Bucket& bucket, int64_t start) {
    return plan_for_bucket(model, schema, assignment, socket_group_.rank(), bucket, start);
  };
  std::vector<int64_t> sizes;
  for (size_t i = 1; i < schema->boundaries.size(); ++i)
    sizes.push_back(align_up(
        plan_of({schema->boundaries[i - 1], schema->boundaries[i]}, 0).min_offsets.back()));
  socket_group_.max(sizes);
  const std::vector<Bucket> buckets = buckets_for(*schema, sizes, bytes_);
  int64_t size = kAlignment;
  for (const Bucket& bucket : buckets) size = std::max(size, plan_of(bucket, 0).min_offsets.back());
  socket_group_.max({&size, 1});
  size = align_up(size);

  // If the ranks share the bucket's memory, each rank writes its own part.
  const bool is_shared = placement == Placement::kSharedHost;
  for (const Bucket& bucket : buckets)
    plans_.push_back(plan_of(bucket, is_shared ? size * socket_group_.rank() : 0));
  copies_ = ReplicaCopies(plans_);
  bucket_ = new_snapshot(socket_group_, ++last_id_, is_shared ? size * socket_group_.size() : size,
                         placement, model.device);
}

CpuCapturer::Result BucketedCapture::capture(const Model& model, const CompiledCapture& compiled) {
  const std::byte* origin = bucket_->memory->data();
  if (!model.device.is_gpu()) return capturers_.on_host.capture(compiled, origin);
  gpu::Stream stream(model.device.index, model.stream);
  stream.hold(bucket_->memory);
  return capturers_.on_gpu.capture(compiled, origin, stream, stats_)
      .result(compiled.plan.targets(), stream, gpu::soon());
}

std::shared_ptr<const HeldVersion> BucketedCapture::check(const GlobalModel& global,
                                                          const SharedSchema& schema,
                                                          Placement placement,
                                                          const Colocation& colocation) {
  const std::string layout = cat(global.layout_hash, schema->hash, static_cast<int>(placement));
  const bool is_planned = layout == layout_ && colocation == colocation_;
  if (!is_planned || compiled_for_ != global.id) {
    compiled_for_ = 0;
    compiled_.clear();
    assignment_ = assignment_for(global, *schema, colocation);
    if (!is_planned) plan_buckets(global.model, *assignment_, schema, placement);
    layout_ = layout;
    colocation_ = colocation;
    for (const CapturePlan& plan : plans_)
      compiled_.push_back(capturers_.compile(global.model, *assignment_, plan));
    compiled_for_ = global.id;
  }

  const auto pass = [this, &global, schema](const HeldVersion::Visit& visit) {
    CpuCapturer::Result whole{std::vector<TensorStats>(schema->manifest.size())};
    for (const CompiledCapture& compiled : compiled_) {
      const CapturePlan& plan = compiled.plan;
      const CpuCapturer::Result part = capture(global.model, compiled);
      for (size_t i = 0; i < part.stats.size(); ++i)
        whole.stats[plan.begin.target + i] += part.stats[i];
      if (!whole.failure) whole.failure = part.failure;
      if (on_bucket)
        on_bucket(static_cast<double>(&plan - plans_.data() + 1) /
                  static_cast<double>(plans_.size()));
      if (!visit) continue;
      socket_group_.run_on_all([&] {
        if (part.failure) std::rethrow_exception(part.failure);
      });
      visit(plan.begin.target, plan.outputs, bucket_);
    }
    return (*digest_reducer_)(socket_group_, schema->manifest, whole, copies_);
  };
  const Digests digests = pass(nullptr);
  std::promise<Digests> pending_digests;
  pending_digests.set_value(digests);
  const auto for_each_bucket = [pass, digests, schema](const HeldVersion::Visit& visit) {
    const Digests again = pass(visit);
    const auto changed = std::ranges::mismatch(digests, again).in1;
    if (changed == digests.end()) return;
    throw Error(
        cat(schema->manifest[changed - digests.begin()].name(), " has changed during the call"));
  };
  return std::make_shared<HeldVersion>(HeldVersion{.tensors = schema,
                                                   .pending_digests = pending_digests.get_future(),
                                                   .rounds = plans_.size(),
                                                   .for_each_bucket = for_each_bucket});
}

}  // namespace weightsync::trainer_side
