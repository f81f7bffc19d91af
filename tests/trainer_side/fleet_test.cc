// Tests fleets with ranks that are threads, so that the sanitizers see them. The other fleet tests
// are in tests/python.
#include "tests/support/failure.h"
#include "tests/trainer_side/engines.h"
#include "tests/trainer_side/ranks.h"

namespace weightsync::trainer_side {
namespace {

bool comes_true(const std::function<bool()>& condition) {
  for (const Deadline deadline = after(60); Clock::now() < deadline;) {
    if (condition()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return false;
}

int64_t step_of(const TestEngine& engine) {
  return engine.receiver.version().value_or(Version()).step;
}

TEST(Requirement, IsANumberOrRoundsAFractionUp) {
  EXPECT_EQ(Requirement::named("all").of(7), 7);
  EXPECT_EQ(Requirement::named("1").of(7), 1);
  EXPECT_EQ(Requirement::named("1.0").of(7), 7);
  EXPECT_EQ(Requirement::named("0.5").of(7), 4);
  for (size_t percent = 0; percent < 100; ++percent)
    EXPECT_EQ(Requirement::named(cat("0.", percent / 10, percent % 10)).of(100), percent);
  for (const char* text : {"", "most", "-1", "1.5", "nan", "2 "})
    EXPECT_TRUE(fails_with("require must be", [&] { Requirement::named(text); })) << text;
}

TEST(Fleets, AnEngineOnAGpuCatchesUpFromASnapshotOnAGpu) {
  TestTrainer trainer;
  const TestEngine first(trainer.manifest, gpus::device(0));
  const TestEngine late(trainer.manifest, gpus::device(1));
  std::atomic<bool> is_listed = false;
  trainer.connect({.list_urls =
                       [&] {
                         return is_listed ? std::vector{first.url(), late.url()}
                                          : std::vector{first.url()};
                       },
                   .transport = "cuda_ipc",
                   .timeout = 10});
  trainer.deliver(1);
  is_listed = true;
  ASSERT_TRUE(comes_true([&] { return step_of(late) == 1; }));
  EXPECT_TRUE(trainer.is_served_by(late, 1));
  EXPECT_EQ(trainer.deliver(2).engines.size(), 2);
  EXPECT_TRUE(trainer.is_served_by(late, 2));
  trainer.publisher.reset();
}

TEST(Fleets, ALostEngineIsLeftBehindOnEveryTransport) {
  for (const Transport& transport : transports_named("auto")) {
    SCOPED_TRACE(transport.name);
    TestTrainer trainer;
    const Device device = gpus::device(transport.name == "nccl" ? 1 : 0);
    const TestEngine staying(trainer.manifest, device);
    TestEngine leaving(trainer.manifest, device);
    trainer.connect({.urls = {leaving.url(), staying.url()},
                     .transport = std::string(transport.name),
                     .require = Requirement::named("1")});
    trainer.deliver(1);
    leaving.receiver.close();
    for (const uint8_t step : {2, 3}) {
      EXPECT_TRUE(trainer.deliver(step).left_behind.contains(leaving.url()));
      EXPECT_TRUE(trainer.is_served_by(staying, step));
    }
    trainer.publisher.reset();
  }
}

TEST(Fleets, AFlipOnAGpuRollsBackAndExportsItsWeightsToAPeer) {
  TestTrainer trainer;
  TestEngine engine(trainer.manifest, gpus::device(0), {.swap = SwapMode::kFlip});
  trainer.connect({.urls = {engine.url()}, .transport = "cuda_ipc"});
  trainer.deliver(1);
  trainer.deliver(2);
  EXPECT_EQ(engine.receiver.rollback(), 1);
  EXPECT_TRUE(trainer.is_served_by(engine, 1));

  const PeerDownload offer = engine.ask(calls::kOfferDownload);
  Socket socket = Socket::dial_tcp("127.0.0.1", offer.port, offer.key, after(10));
  EXPECT_EQ(engine.ask(calls::kDownload, offer).step, 1);
  std::vector<std::byte> lent(2 * trainer.manifest[0].bytes());
  socket.receive(lent, after(10));
  EXPECT_EQ(lent, std::vector(lent.size(), std::byte{1}));
  trainer.deliver(3);
  EXPECT_TRUE(trainer.is_served_by(engine, 3));
  trainer.publisher.reset();
}

TEST(Fleets, AnEngineThatIsHeldForARollbackSwapsOnceOrResumes) {
  TestTrainer trainer;
  TestEngine engine(trainer.manifest, gpus::device(0), {.swap = SwapMode::kFlip});
  trainer.connect({.urls = {engine.url()}, .transport = "cuda_ipc", .timeout = 10});
  trainer.deliver(1);
  trainer.deliver(2);
  const auto hold = [&](const char* name, double seconds) {
    for (const char* call : {"restage", "hold"})
      engine.control(call, {{"rollback", name}, {"seconds", seconds}});
  };
  hold("abandoned", 0.5);
  EXPECT_EQ(engine.receiver.pin()->version().value_or(Version()).step, 2);
  EXPECT_TRUE(
      fails_with("was aborted", [&] { engine.control("rollback", {{"rollback", "abandoned"}}); }));

  hold("finished", 60);
  EXPECT_EQ(engine.receiver.pin(server_side::Gate::kOutermost, after(0)), nullptr);
  for (int call = 0; call < 2; ++call)
    EXPECT_EQ(engine.control("rollback", {{"rollback", "finished"}})["version"], 1);
  EXPECT_TRUE(trainer.is_served_by(engine, 1));
  trainer.publisher.reset();
}

TEST(Fleets, AnEngineWithSlotsAndASchedulerIsPausedAroundEachSwap) {
  for (const SwapMode mode : {SwapMode::kCopy, SwapMode::kFlip, SwapMode::kInPlace}) {
    TestTrainer trainer;
    std::mutex mutex;
    std::string events;
    const auto note = [&](const char* event) {
      const std::lock_guard lock(mutex);
      events += event;
      if (events.ends_with("end pause ")) throw Error("its requests do not finish");
    };
    const auto pause = [&](InFlight in_flight, Deadline /*deadline*/) {
      note(in_flight == InFlight::kAbort ? "pause " : "another pause ");
    };
    TestEngine engine(TestEngine::whole(trainer.manifest), gpus::device(0),
                      {.swap = mode, .on_commit = [&](int64_t /*step*/) { note("swap "); }},
                      {.pause = pause, .end = [&] { note("end "); }});
    trainer.connect({.urls = {engine.url()}, .in_flight = InFlight::kAbort});
    trainer.deliver(1);
    EXPECT_TRUE(fails_with("do not finish", [&] { trainer.deliver(2); }));
    EXPECT_TRUE(trainer.is_served_by(engine, 1));
    trainer.publisher.reset();
    const std::lock_guard lock(mutex);
    EXPECT_EQ(events, "pause swap end pause end ");
  }
}

// The ranks race each other to begin the version that is queued, or to skip it.
TEST(Fleets, RanksAgreeOnWhatIsSkippedAndTheLastVersionIsServed) {
  constexpr int64_t kShare = 1000;
  constexpr int kRanks = 3;
  constexpr int kLast = 100;
  const TensorInfo info{{"w"}, {kRanks * kShare}, DType::kU8};
  for (const char* transport : {"shm", "tcp"}) {
    TestEngine* served = nullptr;
    const auto check = [&](int64_t step) {
      EXPECT_EQ(served->bytes(0), std::vector(info.bytes(), static_cast<std::byte>(step)));
    };
    TestEngine engine({info}, Device(), {.swap = SwapMode::kFlip, .on_commit = check});
    served = &engine;
    std::array<std::vector<bool>, kRanks> skipped;
    on_ranks(kRanks, [&](Group& group, SocketGroup& /*socket_group*/) {
      std::vector<std::byte> own(kShare);
      const ModelSource describe = [&] {
        const TensorView view = TensorView::contiguous(own.data(), info.dtype, {kShare});
        return Model{{{{.info = info, .sharding = {.chunk = kShare}, .view = view}}},
                     {group.rank()}};
      };
      Publisher publisher(
          {std::shared_ptr<void>(), &group}, describe,
          {.urls = {engine.url()}, .transport = transport, .backlog = Backlog::kSkip});
      auto pin = group.rank() == 0 ? engine.receiver.pin() : nullptr;
      std::vector<std::shared_ptr<Update>> updates;
      for (int step = 1; step <= kLast; ++step) {
        if (step == 10) pin.reset();
        std::ranges::fill(own, static_cast<std::byte>(step));
        updates.push_back(publisher.publish(describe, step, false));
      }
      publisher.close(true);
      for (const auto& update : updates)
        skipped[group.rank()].push_back(update->wait(Update::kUntilAll, after(0)).value().skipped);
    });
    EXPECT_EQ(step_of(engine), kLast);
    EXPECT_EQ(std::ranges::count(skipped, skipped[0]), kRanks);
    EXPECT_TRUE(skipped[0][4]);
  }
}

}  // namespace
}  // namespace weightsync::trainer_side
