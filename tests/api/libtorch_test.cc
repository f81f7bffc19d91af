// The C++ API through its public headers alone. Expected values come from ATen.
#include "weightsync/libtorch.h"

#include <ATen/ATen.h>
#include <sys/mman.h>
#include <torch/nn/module.h>

#include <fstream>
#include <future>
#include <random>

#include "tests/support/failure.h"

namespace weightsync::libtorch {
namespace {

namespace fs = std::filesystem;

ReceiverOptions any_port(ReceiverOptions options = {}) {
  options.listen = "127.0.0.1:0";
  return options;
}

Report deliver(const Model& model, const weightsync::Receiver& receiver, int64_t step = 1) {
  return Publisher(model, {.engines = {receiver.url()}}).publish(step).wait();
}

fs::path temporary() {
  return fs::temp_directory_path() / cat("weightsync-", std::random_device()());
}

/// Has a tied head, a buffer and a child.
struct Net : torch::nn::Module {
  explicit Net(at::TensorOptions options) {
    embed = register_parameter("embed", at::randn({7, 5}, options));
    register_parameter("head", embed);
    steps = register_buffer("steps", at::randint(1 << 30, {3}, options.dtype(at::kLong)));
    weight = register_module("inner", std::make_shared<Module>())
                 ->register_parameter("weight", at::randn({5, 5}, options));
  }
  at::Tensor embed;
  at::Tensor steps;
  at::Tensor weight;
};

class LibTorch : public testing::TestWithParam<std::tuple<at::DeviceType, SwapMode>> {
 protected:
  static at::TensorOptions on_device() { return std::get<0>(GetParam()); }
  static SwapMode swap() { return std::get<1>(GetParam()); }
  void SetUp() override {
    if (on_device().device().is_cuda() && !at::hasCUDA()) GTEST_SKIP() << "it needs a GPU";
  }
};

INSTANTIATE_TEST_SUITE_P(Each, LibTorch,
                         testing::Combine(testing::Values(at::kCPU, at::kCUDA),
                                          testing::Values(SwapMode::kFlip, SwapMode::kCopy,
                                                          SwapMode::kInPlace)),
                         [](const auto& info) {
                           return cat(std::get<0>(info.param), "_",
                                      static_cast<int>(std::get<1>(info.param)));
                         });

TEST_P(LibTorch, AModuleArrivesCastAndTiedVersionAfterVersionAndOutlivesItsReceiver) {
  const auto trainer = std::make_shared<Net>(on_device());
  const auto engine = [] {
    const c10::InferenceMode inference;
    return std::make_shared<Net>(on_device().dtype(at::kBFloat16));
  }();
  {
    std::vector<int64_t> committed;
    Receiver receiver(
        {engine},
        any_port({.swap = swap(), .on_commit = [&](int64_t step) { committed.push_back(step); }}));
    Publisher publisher({trainer}, {.engines = {receiver.url()}});
    EXPECT_FALSE(receiver.pin().version());
    for (int64_t step = 1; step <= 3; ++step) {
      trainer->weight.set_data(trainer->weight + 1);
      const void* address = engine->weight.data_ptr();
      const Report report = publisher.publish(step).wait();
      EXPECT_EQ(report.engines.at(0).bytes_sent, (7 * 5 + 5 * 5) * 2 + 3 * 8);
      EXPECT_EQ(receiver.pin().version_id(), report.version_id);
      EXPECT_EQ(engine->weight.data_ptr() != address, swap() == SwapMode::kFlip);
      EXPECT_TRUE(engine->weight.equal(trainer->weight.to(at::kBFloat16)));
    }
    publisher.close();
    EXPECT_EQ(committed, (std::vector<int64_t>{1, 2, 3}));
  }
  EXPECT_TRUE(engine->embed.equal(trainer->embed.to(at::kBFloat16)));
  EXPECT_TRUE(engine->steps.equal(trainer->steps));
}

TEST(LibTorchSwap, AViewShowsTheServedVersionAndVersionCountersMove) {
  const auto trainer = std::make_shared<Net>(at::kCPU);
  const auto engine = std::make_shared<Net>(at::kCPU);
  const Receiver receiver({engine}, any_port());
  Publisher publisher({trainer}, {.engines = {receiver.url()}});
  at::Tensor view;
  for (int64_t step = 1; step <= 6; ++step) {
    if (step == 2 || step == 5) view = step == 2 ? engine->weight.detach().t() : at::Tensor();
    trainer->weight.set_data(trainer->weight + 1);
    const void* address = engine->weight.data_ptr();
    const int64_t version = engine->weight._version();
    publisher.publish(step).wait();
    EXPECT_GT(engine->weight._version(), version);
    EXPECT_EQ(engine->weight.data_ptr() == address, view.defined());
    EXPECT_TRUE((view.defined() ? view.t() : engine->weight).equal(trainer->weight));
  }
}

TEST(LibTorchSwap, ATrainerThatSharesTheEnginesMemoryIsNotWritten) {
  const auto trainer = std::make_shared<Net>(at::kCPU);
  const auto engine = std::make_shared<Net>(at::kCPU);
  engine->weight.set_data(trainer->weight);
  const at::Tensor before = trainer->weight.detach().clone();
  deliver({.module = trainer,
           .tensors = {{"a", at::ones({1, 5})}, {"b", at::ones({5, 1})}},
           .adapters = {{"inner.weight", {"a", "b", 1}}}},
          Receiver({engine}, any_port()));
  EXPECT_TRUE(trainer->weight.equal(before));
  EXPECT_TRUE(engine->weight.equal(before + 1));
}

TEST_P(LibTorch, LoraIsMergedUnderCleanNamesAndUntiesWhatItAdapts) {
  const auto any = [](at::IntArrayRef shape) { return at::randn(shape, on_device()); };
  const at::Tensor tied = any({6, 6});
  const at::Tensor a = any({6, 2}).t();  // strided
  const at::Tensor b = any({6, 2});
  const Model trainer{
      .tensors = {{"module._orig_mod.embed.base_layer.weight", tied},
                  {"module._orig_mod.head.base_layer.weight", tied},
                  {"module.plain", tied},
                  {"a", a},
                  {"b", b}},
      .adapters = {{"module._orig_mod.embed.base_layer.weight", {"a", "b", 0.5F, true}},
                   {"module._orig_mod.head.base_layer.weight", {"a", "b", 0.5F}}}};
  Model engine{.tensors = {{"embed.weight", any({6, 6})},
                           {"head.weight", any({6, 6}).t().clone()},
                           {"plain", any({6, 6})}}};
  const Receiver receiver(engine, any_port({.swap = swap()}));
  deliver(trainer, receiver);
  EXPECT_TRUE(engine.tensors["embed.weight"].allclose(tied + 0.5 * b.mm(a).t(), 1e-5, 1e-5));
  EXPECT_TRUE(engine.tensors["head.weight"].allclose(tied + 0.5 * b.mm(a), 1e-5, 1e-5));
  EXPECT_TRUE(engine.tensors["plain"].equal(tied));
}

TEST_P(LibTorch, TwoWorkersTakeTheirColumnsOfAFusedTensor) {
  Model trainer{.tensors = {{"gate", at::randn({4, 16}, on_device())},
                            {"up", at::randn({4, 16}, on_device())}}};
  const at::Tensor fused = at::zeros({2, 8, 8}, on_device());
  const Workers pair{0, 2, temporary()};
  const auto start = [&](int rank) {
    const Shard shard{{4, 16}, {0, 8 * rank}};
    ReceiverOptions options = any_port({.swap = swap(), .workers = pair});
    options.workers.rank = rank;
    return std::make_unique<Receiver>(
        Model{.tensors = {{"gate", fused[rank].chunk(2)[0]}, {"up", fused[rank].chunk(2)[1]}},
              .shards = {{"gate", shard}, {"up", shard}}},
        options);
  };
  auto second = std::async(std::launch::async, start, 1);
  if (swap() == SwapMode::kFlip) {
    EXPECT_TRUE(fails_with("a flip cannot move", [&] { start(0); }));
    return;
  }
  deliver(trainer, *start(0));
  EXPECT_TRUE(
      at::cat(fused.unbind(), 1).equal(at::cat({trainer.tensors["gate"], trainer.tensors["up"]})));
  EXPECT_EQ(second.get()->version(), 1);
}

TEST(LibTorchModels, EveryDtypeArrivesAsItself) {
  const std::vector<std::pair<at::ScalarType, DType>> all{{at::kFloat, DType::kF32},
                                                          {at::kBFloat16, DType::kBF16},
                                                          {at::kHalf, DType::kF16},
                                                          {at::kDouble, DType::kF64},
                                                          {at::kFloat8_e4m3fn, DType::kF8E4M3},
                                                          {at::kFloat8_e5m2, DType::kF8E5M2},
                                                          {at::kComplexFloat, DType::kC64},
                                                          {at::kBool, DType::kBool},
                                                          {at::kByte, DType::kU8},
                                                          {at::kChar, DType::kI8},
                                                          {at::kUInt16, DType::kU16},
                                                          {at::kShort, DType::kI16},
                                                          {at::kUInt32, DType::kU32},
                                                          {at::kInt, DType::kI32},
                                                          {at::kUInt64, DType::kU64},
                                                          {at::kLong, DType::kI64}};
  for (const auto& [type, dtype] : all) {
    const at::Tensor sent = at::arange(5).to(type);
    const at::Tensor bytes = at::zeros({static_cast<int64_t>(sent.nbytes())}, at::kByte);
    deliver({.tensors = {{"t", sent}}},
            weightsync::Receiver(
                {{.name = "t", .shape = {5}, .dtype = dtype, .address = bytes.data_ptr()}},
                any_port()));
    EXPECT_TRUE(bytes.equal(sent.view(at::kByte))) << type;
  }
}

TEST(LibTorchModels, ParametersThatAreViewsOfOneBufferAreFilledThroughIt) {
  const at::Tensor flat = at::zeros({8});
  const auto engine = std::make_shared<torch::nn::Module>();
  engine->register_parameter("w", flat.slice(0, 2, 6));
  engine->register_buffer("cache", at::zeros({3}));
  deliver({.tensors = {{"w", at::ones({4})}}},
          Receiver({.module = engine, .ignored = {"cache"}}, any_port()));
  EXPECT_EQ(flat.sum().item<float>(), 4);
}

TEST(LibTorchModels, AFunctionIsAskedAtEachPublish) {
  const at::Tensor served = at::zeros({2});
  const Receiver receiver({.tensors = {{"w", served}}}, any_port());
  at::Tensor w = at::ones({2});
  Publisher publisher([&] { return Model{.tensors = {{"w", w}}}; }, {.engines = {receiver.url()}});
  w = w + 1;
  publisher.publish(1).wait();
  EXPECT_TRUE(served.equal(w));
}

TEST(LibTorchModels, BadOnesAreRefusedByName) {
  const at::Tensor w = at::zeros({4, 6});
  const std::vector<std::pair<Model, std::string>> cases{
      {{}, "the model has no tensors"},
      {{.tensors = {{"w", w}}, .adapters = {{"w", {"a", "b"}}}}, "of w needs a scale"},
      {{.tensors = {{"w", w}}, .ignored = {"v"}}, "v is among the model's ignored"},
      {{.tensors = {{"w", {}}}}, "w is an undefined tensor"},
      {{.tensors = {{"w", w.to_sparse()}}}, "w is sparse"},
      {{.tensors = {{"w", w.to(at::kMeta)}}}, "w is on the meta device"},
      {{.tensors = {{"w", w.to(at::kComplexDouble)}}}, "w has the dtype ComplexDouble"},
      {{.tensors = {{"w", w}, {"x.lora_A.weight", w}}}, "list it among the model's adapters"},
      {{.tensors = {{"w", w}}, .shards = {{"v", {}}}}, "v is among the model's shards"},
      {{.tensors = {{"w", w}}, .adapters = {{"w", {"a", "b", 1}}}},
       "a is among the model's adapters"},
      {{.tensors = {{"w", w}, {"a", w}, {"b", w}}, .adapters = {{"w", {"a", "b", 1}}}},
       "do not fit w"},
      {{.tensors = {{"w", w}}, .shards = {{"w", {{8, 6}, {5, 0}}}}}, "does not fit w [8, 6]"},
      {{.tensors = {{"w", w}}, .shards = {{"w", {{4, 8}, {0, 0}}}}},
       "w [4, 8] leave a gap of 8 elements"},
      {{.tensors = {{"w", w}}, .shards = {{"w", {{8, 6}, {0, 0}}}}},
       "w [8, 6] leave a gap from element 24"},
      {{.tensors = {{"w", w.flatten()}}, .shards = {{"w", {.shape = {4, 6}, .flat_offset = 1}}}},
       "falls outside w"},
      {{.tensors = {{"w", w}}, .shards = {{"w", {{-8, 6}, {0, 0}}}}}, "not a possible shape"}};
  for (const auto& one : cases)
    EXPECT_TRUE(fails_with(one.second, [&] { Publisher(one.first, {}); }));
}

TEST(LibTorchModels, BadOptionsAreRefused) {
  const Model model{.tensors = {{"w", at::zeros({2})}}};
  const std::vector<std::pair<PublisherOptions, std::string>> cases{
      {{.files = {{"../config.json", ""}}}, "'../config.json' cannot be saved"},
      {{.files = {{"/config.json", ""}}}, "cannot be saved"},
      {{.files = {{"./weightsync.json", ""}}}, "cannot be saved"},
      {{.dtype = at::kInt}, "dtype must be"},
      {{.transport = "post"}, "no transport 'post'"},
      {{.group = c10::make_intrusive<torch::CustomClassHolder>()}, "group must be"},
      {{.timeout = 0}, "timeout must be"}};
  for (const auto& one : cases)
    EXPECT_TRUE(fails_with(one.second, [&] { Publisher(model, one.first); }));
  EXPECT_TRUE(fails_with("must not be negative", [&] { Publisher(model, {}).publish(-1); }));
  EXPECT_TRUE(fails_with("with no token", [&] { Receiver(model, {.listen = "0.0.0.0:0"}); }));
  EXPECT_TRUE(
      fails_with("data_port must be", [&] { Receiver(model, any_port({.data_port = -1})); }));
}

TEST(LibTorchModels, AFailureKeepsItsKindAndIsPrintedIfNothingReportedIt) {
  const at::Tensor w = at::ones({2});
  Receiver receiver({.tensors = {{"w", w.clone()}}}, any_port({.token = "secret"}));
  EXPECT_TRUE(fails_with("needs a token", [&] { deliver({.tensors = {{"w", w}}}, receiver); }));
  testing::internal::CaptureStderr();
  {
    Publisher publisher({.tensors = {{"w", w}}}, {.engines = {receiver.url()}, .token = "secret"});
    w.fill_(NAN);
    try {
      publisher.publish(1);
      ADD_FAILURE();
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), Error::kNonFinite);
    }
    w.fill_(2);
    receiver.close();
    publisher.publish(2);
  }
  EXPECT_TRUE(
      testing::internal::GetCapturedStderr().starts_with("weightsync: cannot publish step 2"));
}

TEST(LibTorchModels, ACheckpointHasTheFilesAndTheDtypeThatWereGiven) {
  const fs::path folder = temporary();
  const at::Tensor w = at::randn({8});
  Publisher publisher(
      {.tensors = {{"w", w}}},
      {.checkpoints = folder, .files = {{"config.json", "{}"}}, .checkpoint_dtype = at::kHalf});
  const fs::path saved = publisher.save(4).wait(Update::kSaved).checkpoint;
  EXPECT_EQ(saved, folder / "step-4");
  EXPECT_EQ(fs::file_size(saved / "config.json"), 2);
  const at::Tensor stored = at::empty({8}, at::kHalf);
  std::ifstream(saved / "model.safetensors")
      .seekg(-16, std::ios::end)
      .read(static_cast<char*>(stored.data_ptr()), 16);
  EXPECT_TRUE(stored.equal(w.to(at::kHalf)));
  fs::remove_all(folder);
}

TEST(Slots, APinHoldsASwapBackAndMayOutliveItsReceiver) {
  std::array<float, 6> memory{};
  auto receiver =
      std::make_unique<weightsync::Receiver>(std::vector<Slot>{{.name = "w",
                                                                .shape = {2, 3},
                                                                .dtype = DType::kF32,
                                                                .address = memory.data(),
                                                                .strides = {1, 2}}},
                                             any_port());
  Publisher publisher({.tensors = {{"w", at::arange(6.0).view({2, 3})}}},
                      {.engines = {receiver->url()}});
  std::optional<Pin> pin = receiver->pin();
  const Update update = publisher.publish(1);
  EXPECT_FALSE(update.wait_for(0.1) || update.done());
  EXPECT_EQ(memory[1], 0);
  pin.reset();
  update.wait(Update::kServing);
  pin = receiver->pin();
  receiver.reset();
  EXPECT_EQ(pin->version(), 1);
  EXPECT_EQ(memory, (std::array<float, 6>{0, 3, 1, 4, 2, 5}));
}

TEST(Slots, InMemoryThatIsMappedReadOnlyAreFilledAllTheSame) {
  auto* memory =
      static_cast<float*>(mmap(nullptr, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  deliver({.tensors = {{"w", at::ones({4})}}},
          weightsync::Receiver(
              {{.name = "w", .shape = {4}, .dtype = DType::kF32, .address = memory}}, any_port()));
  EXPECT_EQ(memory[3], 1);
  munmap(memory, 4096);
}

TEST(Slots, InASharedMappingAreWrittenThrough) {
  const fs::path path = temporary();
  std::ofstream(path) << "old!";
  const at::Tensor mapped = at::from_file(path.string(), true, 4, at::kByte);
  deliver({.tensors = {{"w", at::full({4}, 'n', at::kByte)}}},
          Receiver({.tensors = {{"w", mapped}}}, any_port()));
  EXPECT_EQ(std::ifstream(path).get(), 'n');
  fs::remove(path);
}

TEST(Slots, BadOnesAreRefusedByName) {
  std::array<float, 8> memory{};
  const auto slot = [&](Shape strides, std::optional<Region> region = {}) {
    return Slot{"w", {2, 2}, std::move(region), DType::kF32, {}, memory.data(), std::move(strides)};
  };
  const std::vector<std::pair<std::vector<Slot>, std::string>> cases{
      {{{.name = "w", .shape = {2}, .dtype = DType::kF32}}, "w has no memory"},
      {{{.name = "w"}}, "of w needs a dtype"},
      {{slot({int64_t{1} << 44, 1})}, "of w is not all in host memory"},
      {{{.name = "w", .dtype = static_cast<DType>(100)}}, "of w needs a dtype"},
      {{slot({1})}, "w has the strides [1]"},
      {{slot({2, -1})}, "of w do not keep"},
      {{slot({0, 1})}, "of w do not keep"},
      {{slot({INT64_MAX, 1})}, "of w do not keep"},
      {{slot({}, Region{{0, 0}, {1, 2}})}, "leave a gap: none holds its element [1, 0]"},
      {{slot({}, Region{{1, 0}, {2, 2}})}, "falls outside w"},
      {{slot({}), slot({})}, "two tensors are named w"},
      {{slot({}), {.name = "v", .shape = {2}, .dtype = DType::kF32, .address = &memory[3]}},
       "w and v overlap in memory"}};
  for (const auto& one : cases)
    EXPECT_TRUE(fails_with(one.second, [&] { weightsync::Receiver(one.first, any_port()); }));
}

}  // namespace
}  // namespace weightsync::libtorch
