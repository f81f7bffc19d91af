#include "trainer_side/capture/bucketed_capture.h"

namespace weightsync::trainer_side {
namespace {

struct Round {
  VersionSchema::Boundary begin;
  VersionSchema::Boundary end;
  Fraction fraction;
};

// Collective.
std::vector<int64_t> largest(Group& group, const std::vector<int64_t>& mine) {
  std::vector<int64_t> all(mine.size() * group.size());
  group.all_gather(std::as_bytes(std::span(mine)), std::as_writable_bytes(std::span(all)));
  for (size_t i = mine.size(); i < all.size(); ++i)
    all[i % mine.size()] = std::max(all[i % mine.size()], all[i]);
  all.resize(mine.size());
  return all;
}

// `sizes` are of what lies between the form's breaks.
std::vector<Round> rounds_for(const VersionSchema& schema, const std::vector<int64_t>& sizes,
                              int64_t limit) {
  std::vector<Round> rounds;
  int64_t room = -1;
  for (size_t i = 0; i < sizes.size(); ++i) {
    const auto& [begin, end] = std::tie(schema.boundaries[i], schema.boundaries[i + 1]);
    if (sizes[i] <= room) {
      rounds.back().end = end;
      room -= sizes[i];
      continue;
    }
    bool is_whole = sizes[i] <= limit;
    for (size_t target = begin.target; target < end.target; ++target)
      is_whole |= schema.has_scales(target);
    const int64_t parts = is_whole ? 1 : (sizes[i] + limit - 1) / limit;
    for (int64_t part = 0; part < parts; ++part) rounds.push_back({begin, end, {part, parts}});
    room = limit - sizes[i];
  }
  return rounds;
}

}  // namespace

void BucketedCapture::clear() {
  layout_.clear();
  orders_.clear();
  bucket_.reset();
}

void BucketedCapture::plan(const Model& model, const ShardAssignment& assignment,
                           const SharedSchema& schema, Placement placement) {
  clear();
  const auto order_of = [&](const Round& round, int64_t floor) {
    return plan_for_bucket(model, schema, assignment, socket_group_.rank(), round.begin, round.end,
                           round.fraction, floor);
  };
  std::vector<int64_t> sizes;
  for (size_t i = 1; i < schema->boundaries.size(); ++i)
    sizes.push_back(
        align_up(order_of({schema->boundaries[i - 1], schema->boundaries[i]}, 0).floors.back()));
  const std::vector<Round> rounds = rounds_for(*schema, largest(socket_group_, sizes), bytes_);
  int64_t size = kAlignment;
  for (const Round& round : rounds) size = std::max(size, order_of(round, 0).floors.back());
  size = align_up(largest(socket_group_, {size}).front());

  // Ranks that share a bucket each have a part of it.
  const bool is_shared = placement == Placement::kSharedHost;
  for (const Round& round : rounds)
    orders_.push_back(order_of(round, is_shared ? size * socket_group_.rank() : 0));
  bucket_ = new_snapshot(socket_group_, ++last_id_, is_shared ? size * socket_group_.size() : size,
                         placement, model.device);
}

CpuCapturer::Result BucketedCapture::capture(const Model& model, const ShardAssignment& assignment,
                                             const CapturePlan& order) {
  const std::byte* origin = bucket_->memory->data();
  if (!model.device.is_gpu()) return capturers_.on_host.capture(model, assignment, order, origin);
  gpu::Stream stream(model.device.index, model.stream);
  stream.hold(bucket_->memory);
  return capturers_.on_gpu.capture(model, assignment, order, origin, stream, stats_)
      .result(order.targets(), stream, gpu::soon());
}

std::shared_ptr<const Captured> BucketedCapture::check(const GlobalModel& global,
                                                       const SharedSchema& schema,
                                                       Placement placement) {
  const auto assignment = std::make_shared<ShardAssignment>(global.model, global.positions,
                                                            ShardAssignment::kSpreadOverRanks);
  const std::string layout = cat(global.layout_hash, schema->hash, static_cast<int>(placement));
  if (layout != layout_) plan(global.model, *assignment, schema, placement);
  layout_ = layout;

  const auto pass = [this, &global, assignment, schema](const Captured::Visit& visit) {
    CpuCapturer::Result whole{std::vector<TensorStats>(schema->manifest.size())};
    for (const CapturePlan& order : orders_) {
      const CpuCapturer::Result part = capture(global.model, *assignment, order);
      for (size_t i = 0; i < part.stats.size(); ++i)
        whole.stats[order.begin.target + i] += part.stats[i];
      if (!whole.failure) whole.failure = part.failure;
      if (on_bucket)
        on_bucket(static_cast<double>(&order - orders_.data() + 1) /
                  static_cast<double>(orders_.size()));
      if (!visit) continue;
      socket_group_.agree([&] {
        if (part.failure) std::rethrow_exception(part.failure);
      });
      visit(order, bucket_);
    }
    return (*digest_reducer_)(socket_group_, schema->manifest, whole);
  };
  const std::vector<std::string> digests = pass(nullptr);
  std::promise<std::vector<std::string>> verdict;
  verdict.set_value(digests);
  const auto in_rounds = [pass, digests, schema](const Captured::Visit& visit) {
    const std::vector<std::string> again = pass(visit);
    const auto changed = std::ranges::mismatch(digests, again).in1;
    if (changed == digests.end()) return;
    throw Error(
        cat(schema->manifest[changed - digests.begin()].name(), " has changed during the call"));
  };
  return std::make_shared<Captured>(
      Captured{.order = std::make_shared<CapturePlan>(CapturePlan{schema}),
               .verdict = verdict.get_future(),
               .rounds = orders_.size(),
               .in_rounds = in_rounds});
}

}  // namespace weightsync::trainer_side
