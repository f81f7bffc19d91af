// Tests an engine whose workers each take their slices through a loader, on any device.
#include "sync/base/in_parallel.h"
#include "sync/net/socket.h"
#include "tests/support/regions.h"
#include "tests/support/routes.h"
#include "tests/trainer_side/engines.h"
#include "tests/trainer_side/example.h"

namespace weightsync::trainer_side {
namespace {

// A real receiver, whose loader copies what it gets to the host.
class LoadingWorker {
 public:
  LoadingWorker(const server_side::SlotRegions& slices, Device device, const Workers& place)
      : receiver(
            [&] {
              const auto stage = [this](const Manifest& slots, const auto& buffer, const auto&) {
                staged_ = buffer.views(slots);
              };
              const auto load = [this](int64_t /*step*/, Deadline /*deadline*/) { read(); };
              return server_side::EngineModel{
                  slices, {.loader = {{.stage = stage, .load = load, .device = device}}}};
            },
            {.listen = "127.0.0.1:0", .workers = place}, {}) {}

  std::vector<std::vector<std::byte>> loaded;
  Device loaded_from;

 private:
  void read() {
    loaded.clear();
    for (const TensorView& view : staged_) {
      loaded.push_back(gpus::get(view.device, view.data, view.count() * size_of(view.dtype)));
      loaded_from = view.device;
    }
  }

  std::vector<TensorView> staged_;

 public:
  server_side::Receiver receiver;
};

class SlicedLoaders : public testing::TestWithParam<Route> {
 protected:
  static bool by_nccl() { return GetParam().transport.sends_by_kernel; }
  static Device device_of(size_t worker) {
    return GetParam().to_gpu ? gpus::device(by_nccl() ? 1 + static_cast<int>(worker) : 0)
                             : Device();
  }
  void SetUp() override {
    if (by_nccl() && gpus::count() < 3) GTEST_SKIP() << "within one process, NCCL needs more GPUs";
  }
};

INSTANTIATE_TEST_SUITE_P(Each, SlicedLoaders, testing::ValuesIn(routes()),
                         [](const auto& info) { return info.param.name(); });

TEST_P(SlicedLoaders, EachGetsItsOwnElementsOnItsDevice) {
  for (int seed = 0; seed < 4; ++seed) {
    SCOPED_TRACE(seed);
    Chance chance(seed);
    const Example example(seed, 1);
    Model model = example.on_rank(0, GetParam().from_gpu ? gpus::device(0) : Device());
    gpu::Stream stream(0);
    model.stream = stream.use();
    const Manifest tensors = choose_dtypes(model.manifest(), {}, DType::kBF16);
    std::array<server_side::SlotRegions, 2> slices;
    std::array<std::vector<std::vector<std::byte>>, 2> expected;
    size_t worker = 0;
    for (size_t i = 0; i < tensors.size(); ++i) {
      for (const Region& region : any_tiling(tensors[i].shape, chance.between(1, 4), chance)) {
        worker = 1 - worker;
        slices[worker].tensors.push_back(tensors[i]);
        slices[worker].regions.push_back(region);
        std::vector<std::byte>& bytes = expected[worker].emplace_back();
        const auto whole = example.expected[i].begin();
        for (const int64_t index : indices_of(region, tensors[i].shape))
          bytes.insert(bytes.end(), whole + 2 * index, whole + 2 * index + 2);
      }
    }
    std::array<std::optional<LoadingWorker>, 2> workers;
    const std::string name = random_key();
    const auto failures = in_parallel(2, [&](size_t i) {
      workers[i].emplace(slices[i], device_of(i), Workers{static_cast<int>(i), 2, name});
    });
    if (failures[0]) std::rethrow_exception(failures[0]);

    const auto describe = [&] { return model; };
    PublisherOptions options{.urls = {workers[0].value().receiver.url()},
                             .transport = std::string(GetParam().transport.name),
                             .timeout = 30};
    options.snapshot = seed != 3;
    if (seed == 2 && GetParam().transport.name == "tcp") options.delta = true;
    Publisher publisher(std::make_shared<SingleRankGroup>(), describe, options);
    for (int step = 0; step < 3; ++step) {
      publisher.publish(describe, step, false)->wait(Update::kUntilAll, after(100));
      for (size_t i = 0; i < 2; ++i) {
        LoadingWorker& own = workers[i].value();
        EXPECT_EQ(std::exchange(own.loaded, {}), expected[i]);
        EXPECT_EQ(own.loaded_from, device_of(i));
      }
    }
  }
}

// An engine that, as vLLM does, needs all the GPU memory that it has left free. It holds on to each
// version until the next one begins to arrive.
class FrugalWorker {
 public:
  FrugalWorker(const Manifest& tensors, std::shared_ptr<Memory> reserved)
      : receiver(
            [&] {
              const server_side::Loader loader{
                  .stage = [this](const auto&, const auto& buffer,
                                  const auto&) { held = buffer.memory; },
                  .load = [](int64_t /*step*/, Deadline /*deadline*/) {},
                  .device = gpus::device(0),
                  .may_take_free_memory = false,
                  .reserved = reserved,
                  .before_staging = [this] { held = keeps_last ? held : nullptr; }};
              return server_side::EngineModel{TestEngine::whole(tensors), {.loader = loader}};
            },
            {.listen = "127.0.0.1:0"}, {}) {}

  std::byte first_byte() const { return gpus::get(held->device(), held->data(), 1)[0]; }

  bool keeps_last = false;
  std::shared_ptr<Memory> held;
  server_side::Receiver receiver;
};

TEST(LoaderThatTakesNoFreeMemory, StagesInItsReservationOrElseOnTheHost) {
  TestTrainer trainer(1 << 20);
  for (const bool has_reserved : {true, false}) {
    const std::shared_ptr<Memory> reserved = has_reserved ? gpu::allocate(0, 5 << 20) : nullptr;
    FrugalWorker worker(trainer.manifest, reserved);
    trainer.connect({.urls = {worker.receiver.url()}, .transport = "tcp", .delta = false});
    const auto forecast = [&] {
      return trainer.publisher.value().preview(trainer.describe()).staging.begin()->second.at(0);
    };
    const Memory* first = nullptr;
    for (const uint8_t value : {1, 2, 3}) {
      EXPECT_EQ(forecast().place, has_reserved ? "gpu" : "pinned");
      trainer.deliver(value);
      EXPECT_EQ(worker.first_byte(), std::byte{value});
      EXPECT_EQ(worker.held->device().is_gpu(), has_reserved);
      if (value == 1) first = has_reserved ? reserved.get() : worker.held.get();
      EXPECT_EQ(worker.held.get(), first);
    }
    worker.keeps_last = true;
    const std::shared_ptr<Memory> last = worker.held;
    trainer.deliver(1);
    EXPECT_EQ(worker.held->device(), Device());
    EXPECT_EQ(gpus::get(last->device(), last->data(), 1)[0], std::byte{3});
    trainer.publisher.reset();
  }
}

TEST(LoaderOnAFullGpu, GetsItsVersionInPinnedHostMemory) {
  TestTrainer trainer(1 << 20);
  LoadingWorker worker(TestEngine::whole(trainer.manifest), gpus::device(0), {});
  const std::shared_ptr<Memory> others = gpus::fill_up(0);
  trainer.connect({.urls = {worker.receiver.url()}, .transport = "tcp"});
  EXPECT_TRUE(trainer.deliver(2).engines[0].notes.at(0).starts_with("staged in pinned host"));
  EXPECT_EQ(worker.loaded, std::vector(2, std::vector(2 << 20, std::byte{2})));
  EXPECT_EQ(worker.loaded_from, Device());
}

}  // namespace
}  // namespace weightsync::trainer_side
