// Tests that each slot gets its bytes, for any sharding, tensor layout and dtype.
#include "trainer_side/plan/version_schema.h"

#include <numeric>

#include "sync/delivery/send_plan.h"
#include "sync/transport/snapshot_reader.h"
#include "tests/support/failure.h"
#include "tests/trainer_side/example.h"
#include "tests/trainer_side/ranks.h"
#include "trainer_side/capture/full_tensors.h"
#include "trainer_side/capture/snapshot_capture.h"

namespace weightsync::trainer_side {
namespace {

using Bytes = std::vector<std::byte>;

// A box goes to a tensor of its own, with its dimensions in any order. Two that have one shape may
// take turns in one tensor instead.
std::vector<Move> any_moves(const TensorInfo& info, Chance& chance) {
  std::vector<Move> moves;
  for (const Region& box : any_tiling(info.shape, chance.between(1, 3), chance)) {
    if (element_count(box.extents) == 0) continue;
    std::vector<size_t> order(box.extents.size());
    std::iota(order.begin(), order.end(), 0);
    std::swap(order.back(), order[chance.between(0, std::ssize(order) - 1)]);
    Move move{cat(info.name(), ".", moves.size()), {}, box, 0, Shape(order.size())};
    for (const size_t d : order) move.shape.push_back(box.extents[d]);
    for (size_t i = 0; i < order.size(); ++i) move.strides[order[i]] = strides_of(move.shape)[i];
    moves.push_back(move);
  }
  if (const int64_t rows = info.shape[0], kind = chance.between(0, 3);
      info.shape.size() == 2 && rows % 2 == 0 && kind < 2) {
    const int64_t columns = info.shape[1];
    moves.clear();
    for (const int64_t half : {0, 1}) {
      moves.push_back({info.name(),
                       kind == 0 ? info.shape : Shape{rows / 2, 2 * columns},
                       {{half * rows / 2, 0}, {rows / 2, columns}},
                       kind == 0 ? half * columns : half,
                       {2 * columns, kind + 1}});
    }
  }
  return moves;
}

SharedConversions any_conversions(const Model& model, Chance& chance) {
  Conversions conversions;
  std::map<int64_t, const TensorInfo*> by_width;
  for (const ModelTensor& tensor : model.tensors) {
    const TensorInfo& info = tensor.info;
    if (info.shape.size() == 2 && by_width.contains(info.shape[1])) {  // they are joined
      const TensorInfo& first = *by_width.extract(info.shape[1]).mapped();
      const Shape shape{first.shape[0] + info.shape[0], info.shape[1]};
      for (const TensorInfo* each : {&first, &info}) {
        const int64_t origin = each == &first ? 0 : first.count();
        conversions.rearranged[each->name()] = {
            each->shape, {{first.name(), shape, whole_of(each->shape), origin, {shape[1], 1}}}};
      }
      continue;
    }
    if (info.shape.size() == 2) by_width[info.shape[1]] = &info;
    if (chance.between(0, 3) > 0)
      conversions.rearranged[info.name()] = {info.shape, any_moves(info, chance)};
  }
  return conversions_from(conversions_json(std::make_shared<Conversions>(conversions)));
}

// By their stored names, element by element.
std::map<std::string, std::vector<float>> values_of(const Example& example,
                                                    const Conversions& conversions) {
  Model model = example.unsharded();
  SingleRankGroup alone;
  FullTensors whole(alone, [&] { return model; }, {DType::kF32});
  std::map<std::string, std::vector<float>> values;
  for (size_t i = 0; i < model.tensors.size(); ++i) {
    const TensorInfo& info = model.tensors[i].info;
    std::vector<float> merged(info.count());
    whole.fill(i, std::array{reinterpret_cast<std::byte*>(merged.data())}, nullptr, after(10));
    if (!conversions.rearranged.contains(info.name())) {
      values[info.name()] = merged;
      continue;
    }
    for (const Move& move : conversions.rearranged.at(info.name()).moves) {
      std::vector<float>& stored = values[move.name];
      stored.resize(element_count(move.shape));
      for (const int64_t index : indices_of(move.box, info.shape)) {
        int64_t at = move.origin;
        int64_t rest = index;
        for (size_t d = info.shape.size(); d-- > 0; rest /= info.shape[d])
          at += (rest % info.shape[d] - move.box.offsets[d]) * move.strides[d];
        stored[at] = merged[index];
      }
    }
  }
  return values;
}

// An engine with every tensor in any tiling, some of them in FP8, and the bytes that it must get.
struct Wanted {
  void add(const TensorInfo& info, Bytes bytes, Chance& chance) {
    for (const Region& region : any_tiling(info.shape, chance.between(1, 3), chance))
      engine.layout[0].push_back({engine.tensors.size(), region});
    engine.tensors.push_back(info);
    tensors.push_back(std::move(bytes));
  }
  void add_dense(TensorInfo info, const std::vector<float>& values, Chance& chance) {
    info.dtype = chance.castable();
    Bytes bytes(info.bytes());
    for (int64_t i = 0; i < info.count(); ++i)
      scalar::store(bytes.data(), info.dtype, i, values[i]);
    add(info, bytes, chance);
  }
  void add_fp8(TensorInfo info, const std::vector<float>& values, bool per_channel,
               Chance& chance) {
    Shape grid = info.shape;
    const int64_t columns = grid.back();
    const int64_t rows = grid[grid.size() - 2];
    const int64_t bands = grid[grid.size() - 2] = per_channel ? rows : (rows + 127) / 128;
    grid.back() = per_channel ? 1 : (columns + 127) / 128;
    const auto block_of = [&](int64_t i) {
      if (per_channel) return i / columns;
      return (i / columns / rows * bands + i / columns % rows / 128) * grid.back() +
             i % columns / 128;
    };
    std::vector<float> peaks(element_count(grid));
    for (int64_t i = 0; i < info.count(); ++i)
      peaks[block_of(i)] = std::max(peaks[block_of(i)], std::abs(values[i]));
    Bytes codes;
    for (int64_t i = 0; i < info.count(); ++i)
      codes.push_back(
          static_cast<std::byte>(e4m3::rounded(values[i] * (1 / peaks[block_of(i)] * 448))));
    Bytes scales(4 * peaks.size());
    for (int64_t i = 0; i < std::ssize(peaks); ++i)
      scalar::store(scales.data(), DType::kF32, i, 1 / (1 / peaks[i] * 448));
    info.dtype = DType::kF8E4M3;
    add(info, codes, chance);
    add({{info.name() + (per_channel ? "_scale" : "_scale_inv")}, grid}, scales, chance);
  }

  Bytes of_slot(const Slice& slot) const {
    const TensorInfo& info = engine.tensors[slot.tensor];
    Bytes bytes;
    for (const int64_t index : indices_of(slot.region, info.shape)) {
      const auto at = tensors[slot.tensor].begin() + index * size_of(info.dtype);
      bytes.insert(bytes.end(), at, at + size_of(info.dtype));
    }
    return bytes;
  }

  PlannedEngine engine{.layout = Layout(1)};
  std::vector<Bytes> tensors;
};

void expect_right_bytes(int seed, bool on_gpu) {
  Chance chance(seed);
  const int shards = 1 + seed % 3;
  Example example(seed, shards);
  if (seed % 4 == 0) example.add_large();
  Model stored = example.unsharded();
  stored.conversions = any_conversions(stored, chance);
  const auto values = values_of(example, *stored.conversions);
  Wanted wanted;
  const SharedSchema plain = own_schema(stored, {});
  for (const TensorInfo& info : plain->manifest) {
    const int64_t kind = chance.between(0, 3);
    kind < 2 ? wanted.add_dense(info, values.at(info.name()), chance)
             : wanted.add_fp8(info, values.at(info.name()), kind == 2, chance);
  }
  const SharedSchema schema = schema_for(stored, std::array{&wanted.engine}, {});
  const std::vector<Slice>& slots = wanted.engine.layout[0];
  std::vector<Bytes> found(slots.size());
  for (size_t i = 0; i < slots.size(); ++i) found[i].resize(wanted.of_slot(slots[i]).size());
  std::atomic<int64_t> sent = 0;

  on_ranks(shards + seed % 2, [&](Group& trainer, SocketGroup& socket_group) {
    Model model =
        example.on_rank(socket_group.rank(), on_gpu ? gpus::device(socket_group.rank()) : Device());
    model.conversions = stored.conversions;
    std::optional<gpu::Stream> stream;
    if (on_gpu) model.stream = stream.emplace(model.device.index).use();
    Capturers capturers(socket_group, trainer);
    SnapshotCapture snapshots(socket_group, capturers);
    GlobalModelCache cache;
    cache.open_call(socket_group, {}, [&] { return model; });
    const auto [captured, finish, failure] = snapshots.capture(
        cache.global(), schema, seed % 5 < 2 ? Placement::kSharedHost : Placement::kAnywhere);
    SnapshotReader reader;
    const SnapshotReader::Reading reading(reader);
    for (const Chunk& chunk : chunks_for(wanted.engine, 0, *captured->outputs)) {
      auto to = found[chunk.slot].begin() + chunk.offset;
      reader.read(*captured->snapshot, chunk, after(30),
                  [&](auto bytes) { to = std::ranges::copy(bytes, to).out; });
      sent += chunk.size;
    }
    if (finish) finish(after(30));
    for (size_t i = 0; i < wanted.tensors.size(); ++i) {
      const TensorInfo& info = wanted.engine.tensors[i];
      EXPECT_EQ(captured->digests()[wanted.engine.match.sources[i]],
                info.digest(cpu::digest(wanted.tensors[i].data(), info.dtype, 0, info.count())))
          << info.name() << ", seed " << seed;
    }
  });
  for (size_t i = 0; i < slots.size(); ++i)
    ASSERT_TRUE(found[i] == wanted.of_slot(slots[i])) << "slot " << i << ", seed " << seed;
  ASSERT_EQ(sent, payload_of(wanted.engine)) << "seed " << seed;
}

TEST(VersionSchemas, EverySlotGetsItsBytesForAnyShardingLayoutAndEncoding) {
  for (int seed = 0; seed < 120; ++seed) ASSERT_NO_FATAL_FAILURE(expect_right_bytes(seed, false));
}

TEST(GpuVersionSchemas, EverySlotGetsItsBytesForAnyShardingLayoutAndEncoding) {
  for (int seed = 0; seed < 20; ++seed) ASSERT_NO_FATAL_FAILURE(expect_right_bytes(seed, true));
}

TEST(Conversions, AMoveThatLeavesEitherTensorOrRepeatsAnElementIsRefused) {
  const auto read = [](const Region& box, int64_t origin, const Shape& strides) {
    Conversions conversions;
    conversions.rearranged["w"] = {{4, 6}, {{"stored", {6, 4}, box, origin, strides}}};
    conversions_from(conversions_json(std::make_shared<Conversions>(conversions)));
  };
  const Region whole = whole_of({4, 6});
  read(whole, 0, {1, 4});
  EXPECT_TRUE(fails_with("does not fit", [&] { read(whole, 1, {1, 4}); }));
  EXPECT_TRUE(fails_with("does not fit", [&] { read(whole, 0, {1, INT64_MAX}); }));
  EXPECT_TRUE(fails_with("does not fit", [&] { read(whole, 0, {1, 3}); }));
  EXPECT_TRUE(fails_with("does not fit", [&] { read(whole, 20, {1, -4}); }));
  EXPECT_TRUE(fails_with("does not fit", [&] { read({{1, 0}, {4, 6}}, 0, {1, 4}); }));
}

}  // namespace
}  // namespace weightsync::trainer_side
