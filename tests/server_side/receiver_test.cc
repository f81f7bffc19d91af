// Tests a receiver with a hand-written trainer that makes each protocol call itself, and so can get
// any of them wrong.
#include <cstring>
#include <future>

#include "tests/server_side/engine.h"
#include "tests/support/failure.h"
#include "tests/support/routes.h"
#include "tests/sync/transport/remote_rank.h"

namespace weightsync::server_side {
namespace {

constexpr int64_t kBytes = 4096;  // of each tensor

class Receivers : public testing::TestWithParam<std::tuple<Route, SwapMode>> {
 protected:
  using Chunks = std::vector<Chunk>;
  static Chunks all_chunks() {
    return {{0, 0, kBytes, 0}, {1, 0, 1024, kBytes}, {1, 1024, kBytes - 1024, kBytes + 1024}};
  }
  static bool in_place() { return std::get<1>(GetParam()) == SwapMode::kInPlace; }
  static Route route() { return std::get<0>(GetParam()); }
  static Device device() { return route().to_gpu ? gpus::device(0) : Device(); }
  static Device source() {
    return route().from_gpu ? gpus::device(route().transport.name == "nccl" ? 1 : 0) : Device();
  }

  void SetUp() override {
    if (route().transport.name == "nccl" && source() == device())
      GTEST_SKIP() << "within one process, NCCL needs two cards";
    connect();
    stage(1, all_chunks());
    call("commit");
  }

  void connect() {
    const Transport transport = route().transport;
    const OpenAnswer opened =
        engine.ask(calls::kOpen, {.credentials = {"a"},
                                  .slots_hash = engine.ask(calls::kSlots).hash,
                                  .leaders = {0, 1},
                                  .transport = std::string(transport.name)});
    request = {.update = {{opened.session, "a"}, {.incarnation = "a", .digest = "d"}}};
    const DataAddress& worker = opened.addresses.at(0);
    Endpoint rank{.host = "127.0.0.1", .key = opened.session, .device = source(), .is_named = true};
    if (transport.plan != nullptr) {
      rank.shared = std::make_shared<EngineSenderState>(
          transport.plan({transport.describe(rank)}, {worker.description}));
    }
    sender = transport.dial(rank, worker.address, after(10));
    const auto joining = std::async(std::launch::async, [&] { sender->join(after(30)); });
    engine.ask(calls::kAttach, request.update.session);
  }

  Json call(const std::string& name) {
    Json body = name == "stage" ? Json(request) : Json(request.update);
    body["timeout"] = 30;
    return engine.control(name, body);
  }

  /// Every byte of the version is `step`, until `damage` changes it.
  void stage(int step, Chunks chunks, const std::function<void(std::byte*)>& damage = nullptr) {
    const std::shared_ptr<Memory> bytes = Mapping::anonymous(2 * kBytes);
    std::memset(bytes->data(), step, 2 * kBytes);
    request.digests = digests_of(slots, WeightBuffer{bytes, {0, kBytes}}.views(slots));
    request.update.version.step = step;
    request.update.version.sequence = step;
    if (damage) damage(bytes->data());
    const auto snapshot = make_snapshot(route().transport, source(), 2 * kBytes);
    snapshot->id = step;
    gpus::copy(snapshot->memory->device(), snapshot->memory->data(), bytes->data(), 2 * kBytes,
               true);
    sender->start({snapshot->id, snapshot, std::move(chunks), {}}, after(30));
    const auto sending = std::async(std::launch::async, [&] { sender->finish(after(30)); });
    call("stage");
  }

  void expect_serves(int step) {
    const auto pin = engine.receiver.pin(Gate::kOutermost, after(0));
    ASSERT_TRUE(pin);
    EXPECT_EQ(pin->version().value_or(Version()).step, step);
    for (const TensorView& view : engine.views)
      EXPECT_EQ(gpus::get(view.device, view.data, kBytes),
                std::vector(kBytes, static_cast<std::byte>(step)));
  }

  void expect_no_harm_done() {
    if (in_place()) {
      EXPECT_TRUE(
          fails_with("not whole", [&] { engine.receiver.pin(Gate::kOutermost, after(0)); }));
      EXPECT_EQ(engine.control("", nullptr)["state"], "broken");
    } else {
      expect_serves(1);
    }
    EXPECT_THROW(call("commit"), Error);
    connect();
    stage(3, all_chunks());
    call("commit");
    expect_serves(3);
  }

  const Manifest slots{{{"first"}, {kBytes / 2}, DType::kBF16}, {{"second"}, {kBytes / 4}}};
  int commits = 0;
  TestEngine engine{
      slots, device(), {.swap = std::get<1>(GetParam()), .on_commit = [this](int64_t /*step*/) {
                          ++commits;
                        }}};
  std::unique_ptr<Sender> sender;
  StageRequest request;
};

INSTANTIATE_TEST_SUITE_P(Each, Receivers,
                         testing::Combine(testing::ValuesIn(routes()),
                                          testing::Values(SwapMode::kFlip, SwapMode::kCopy,
                                                          SwapMode::kInPlace)),
                         [](const auto& info) {
                           return cat(std::get<0>(info.param).name(), "_",
                                      name_of(std::get<1>(info.param)));
                         });

TEST_P(Receivers, ADroppedPayloadIsNamedAndNotCommitted) {
  Chunks chunks = all_chunks();
  chunks.erase(chunks.begin() + 1);
  EXPECT_TRUE(fails_with("bytes 0 to 1024 of second never arrived", [&] { stage(2, chunks); }));
  expect_no_harm_done();
}

TEST_P(Receivers, ADroppedPayloadOfZerosIsNoticedToo) {
  EXPECT_TRUE(fails_with("of second never arrived", [&] { stage(0, {all_chunks()[0]}); }));
  expect_no_harm_done();
}

TEST_P(Receivers, ARepeatedPayloadIsNamedAndNotCommitted) {
  Chunks chunks = all_chunks();
  chunks.push_back(chunks[1]);
  EXPECT_TRUE(fails_with("second arrived twice", [&] { stage(2, chunks); }));
  expect_no_harm_done();
}

TEST_P(Receivers, AFlippedBitIsNamedAndNotCommitted) {
  const auto flip = [](std::byte* data) { data[2 * kBytes - 1] ^= std::byte{0x80}; };
  EXPECT_TRUE(fails_with("second does not match", [&] { stage(2, all_chunks(), flip); }));
  expect_no_harm_done();
}

TEST_P(Receivers, AChunkOutsideItsSlotIsRefusedBeforeAnyWrite) {
  for (const Chunk& chunk :
       {Chunk{2, 0, 4, 0}, {0, kBytes - 2, 4, 0}, {0, -2, 2, 0}, {1, 2, 4, 0}}) {
    EXPECT_TRUE(fails_with("a chunk", [&] { stage(2, {chunk}); }));
    expect_serves(1);
    connect();
  }
}

TEST_P(Receivers, AnAbortedVersionIsNeverServed) {
  stage(2, all_chunks());
  call("abort");
  expect_no_harm_done();
}

TEST_P(Receivers, CommittingTwiceSwapsOnce) {
  stage(2, all_chunks());
  EXPECT_EQ(call("commit"), call("commit"));
  EXPECT_EQ(commits, 2);
  expect_serves(2);
}

}  // namespace
}  // namespace weightsync::server_side
