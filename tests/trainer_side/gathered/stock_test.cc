// Tests publishing to stock vLLM over NCCL, with stand-ins for both. tests/python covers the
// handoff through a folder.
#include "sync/base/environment.h"
#include "sync/base/sha256.h"
#include "tests/support/certificate.h"
#include "tests/support/chance.h"
#include "tests/support/failure.h"
#include "tests/support/stand_in/vllm.h"
#include "trainer_side/gathered/stock/nccl_broadcast.h"
#include "trainer_side/gathered/stock/nccl_peer.h"
#include "trainer_side/gathered/stock/server.h"
#include "trainer_side/publisher.h"

namespace weightsync::trainer_side {
namespace {

class StockVllm : public testing::Test {
 protected:
  /// Tensors of odd sizes and several dtypes, and an attention module that is larger than a call.
  void build(int seed, int64_t projection = 35) {
    Chance chance(seed);
    model = {.device = gpus::device(0), .stream = stream_.use()};
    const auto add = [&](const std::string& name, DType dtype, int64_t count) {
      std::vector<std::byte> bytes(count * size_of(dtype), static_cast<std::byte>(count % 2));
      if (is_castable(dtype) && count < 1000) bytes = chance.numbers(dtype, count);
      std::byte* data = memory_.emplace_back(gpu::allocate(0, std::ssize(bytes) + 1))->data();
      gpus::put(model.device, data, bytes);
      model.tensors.push_back({{.info = {{name}, {count}, dtype, Role::kBuffer},
                                .view = {data, dtype, {count}, {1}, model.device}}});
      expected[name] = std::move(bytes);
    };
    add("model.flags", DType::kBool, chance.between(1, 9));
    add("model.norm.weight", DType::kBF16, chance.between(1, 99));
    add("model.nothing", DType::kBF16, 0);
    add("model.steps", DType::kI64, chance.between(1, 3));
    for (const char* letter : {"q", "k", "v"})
      add(cat("model.layers.0.self_attn.", letter, "_proj.weight"), DType::kBF16, projection);
    add("lm_head.weight", DType::kBF16, chance.between(1, 99));
  }

  void connect(const std::vector<std::string>& urls, const std::string& transport = "auto") {
    publisher.emplace(
        std::make_shared<SingleRankGroup>(), [this] { return model; },
        PublisherOptions{.urls = urls, .transport = transport, .timeout = 20});
  }
  Report publish(int64_t step) {
    const auto update = publisher->publish([this] { return model; }, step, false);
    return update->wait(Update::kUntilAll, Clock::now()).value();
  }
  void TearDown() override { publisher.reset(); }

  Model model;
  stand_in::Vllm::Tensors expected;
  std::optional<Publisher> publisher;

 private:
  gpu::Stream stream_{0};
  std::vector<std::shared_ptr<Memory>> memory_;
};

TEST_F(StockVllm, EveryWorkerOfEachReleaseUnpacksTheTrainersBits) {
  for (int seed = 0; seed < 4; ++seed) {
    stand_in::Vllm unpadded(30 + seed, 1 + seed % 2);
    stand_in::Vllm padded(35 + seed / 2, 2 - seed % 2);
    build(seed);
    connect({unpadded.url(), padded.url()});
    publish(1);
    build(seed + 10);
    EXPECT_EQ(publish(2).engines.at(1).transport, "nccl");
    for (const stand_in::Vllm* engine : {&unpadded, &padded}) {
      for (const auto& held : engine->weights) EXPECT_EQ(held, expected) << "seed " << seed;
      EXPECT_EQ(engine->version, "2");
      EXPECT_FALSE(engine->is_paused || engine->is_open);
    }
    publisher.reset();
  }
}

TEST_F(StockVllm, LayersThatItFusesComeInOneCallHoweverLarge) {
  stand_in::Vllm engine(35, 1);
  build(0, 24 << 20);
  connect({engine.url()});
  publish(1);
  ASSERT_EQ(engine.calls.size(), 3);
  EXPECT_EQ(engine.calls[1].size(), 3);
  EXPECT_TRUE(engine.weights[0] == expected);
}

TEST_F(StockVllm, AFailedRoundIsRepairedByAWholeNewOneAndTheEngineIsPausedUntilThen) {
  stand_in::Vllm engine(35, 1);
  build(0);
  connect({engine.url()});
  publish(1);
  engine.failing_updates = 1;
  build(1);
  publish(2);
  EXPECT_EQ(engine.weights[0], expected);

  engine.failing_updates = 2;
  build(2);
  EXPECT_TRUE(fails_with("CUDA out of memory. The engine may hold a mixture", [&] { publish(3); }));
  EXPECT_TRUE(engine.is_paused);
  engine.is_open = true;  // as a trainer leaves it that dies
  connect({engine.url()});
  publish(4);
  EXPECT_EQ(engine.weights[0], expected);
  EXPECT_FALSE(engine.is_paused);
}

TEST_F(StockVllm, APublisherThatOnlyExplainsLeavesTheLiveTrainerItsCommunicator) {
  build(0);
  const stand_in::Vllm engine(36, 1);
  connect({engine.url()});
  publish(1);
  const ModelSource describe = [this] { return model; };
  Publisher onlooker(std::make_shared<SingleRankGroup>(), describe, {.urls = {engine.url()}});
  EXPECT_EQ(onlooker.preview(describe).engines.at(0).transport, "nccl");
  EXPECT_EQ(engine.joins, 1);
  EXPECT_EQ(publish(2).engines.at(0).transport, "nccl");
  publisher.reset();
}

TEST_F(StockVllm, ANewerReleaseGetsBroadcastsThatDoNotDependOnItsPacking) {
  build(0);
  const stand_in::Vllm too_old(29, 1);
  EXPECT_TRUE(fails_with("takes no NCCL id", [&] { connect({too_old.url()}, "nccl"); }));
  const stand_in::Vllm newer(37, 2);
  connect({newer.url()});
  EXPECT_EQ(publish(1).engines.at(0).transport, "nccl");
  for (const auto& held : newer.weights) EXPECT_EQ(held, expected);
  publisher.reset();
}

TEST_F(StockVllm, EachServerIsPausedOnlyForItsOwnBroadcasts) {
  std::array<stand_in::Vllm, 2> engines{stand_in::Vllm(36, 1), stand_in::Vllm(36, 1)};
  std::vector<bool> was_other_paused;
  for (const size_t i : {0, 1})
    engines[i].on_load = [&, i] { was_other_paused.push_back(engines[1 - i].is_paused); };
  build(0);
  connect({engines[0].url(), engines[1].url()});
  EXPECT_EQ(publish(1).engines.size(), 2);
  EXPECT_EQ(was_other_paused, std::vector(2, false));

  engines[0].failing_updates = 2;
  build(1);
  EXPECT_TRUE(fails_with(engines[0].url() + ": /update_weights", [&] { publish(2); }));
  EXPECT_EQ(engines[1].version, "2");
  EXPECT_EQ(engines[1].weights[0], expected);
  publisher.reset();
}

TEST_F(StockVllm, TheTrainerGoesOnWhileItLoadsABroadcast) {
  build(0);
  stand_in::Vllm engine(36, 1);
  std::promise<void> has_returned;
  engine.on_load = [returned = has_returned.get_future().share()] {
    if (returned.wait_for(std::chrono::seconds(10)) != std::future_status::ready)
      throw Error("the trainer waits for the load");
  };
  engine.is_paused = true;
  stock::NcclBroadcaster broadcaster({Address::parse(engine.url())}, 0, 16, after(20));
  std::shared_ptr<Memory> wire;
  broadcaster.start(after(20));
  broadcaster.send({{model.tensors[1].info, model.tensors[1].view.data}}, wire, after(20));
  has_returned.set_value();
  broadcaster.finish(after(20));
  EXPECT_EQ(engine.weights[0].at("model.norm.weight"), expected.at("model.norm.weight"));
}

TEST(StockCalls, TheExpertsOfALargeBucketAreSplitButNoExpertIs) {
  std::vector<stock::NamedTensor> tensors;
  for (int expert = 0; expert < 5; ++expert) {
    for (const char* layer : {"gate_proj", "up_proj"})
      tensors.push_back({{{cat("mlp.experts.", expert, ".", layer, ".weight")}, {10}, DType::kU8}});
  }
  std::vector<size_t> sizes;
  for (const auto& call : stock::calls_of(tensors, 25)) sizes.push_back(call.size());
  EXPECT_EQ(sizes, (std::vector<size_t>{4, 4, 2}));
}

// The lines are formatted as vLLM 0.36 reports them. The stand-in for NCCL is version 2.28.9.
TEST_F(StockVllm, BehindHttpsItGetsABroadcastOnlyIfNcclIsNamed) {
  const TestCertificate certificate;
  if (certificate.path.empty()) GTEST_SKIP() << "it needs openssl";
  stand_in::Vllm engine(36, 1, certificate.path);
  build(0);
  connect({engine.url()});
  EXPECT_TRUE(fails_with("the stand-in reads no folder", [&] { publish(1); }));
  EXPECT_EQ(engine.joins, 0);
  connect({engine.url()}, "nccl");
  EXPECT_EQ(publish(2).engines.at(0).transport, "nccl");
  publisher.reset();
}

TEST_F(StockVllm, AnotherVersionOfNcclIsFoundBeforeItsWorkersJoin) {
  build(0);
  stand_in::Vllm engine(35, 2);
  engine.system_env["pip_packages"] = "numpy==2.3.5\nnvidia-nccl-cu13==2.30.7\ntorch==2.14.0";
  EXPECT_TRUE(fails_with("vLLM has nvidia-nccl-cu13==2.30.7 and the trainer has NCCL 2.28.9",
                         [&] { connect({engine.url()}, "nccl"); }));
  connect({engine.url()});
  EXPECT_EQ(engine.joins, 0);

  engine.system_env["pip_packages"] = "nvidia-nccl-cu12==2.27.5\nnvidia-nccl-cu13==2.28.9";
  connect({engine.url()});
  EXPECT_EQ(publish(1).engines.at(0).transport, "nccl");
  publisher.reset();
}

TEST_F(StockVllm, AGpuThatItSharesWithTheTrainerIsFoundBeforeItsWorkersJoin) {
  for (const char* name :
       {"CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NCCL_HOSTID"}) {
    if (!environment_variable(name).empty())
      GTEST_SKIP() << name << " renumbers the trainer's GPUs";
  }
  build(0);
  stand_in::Vllm engine(35, 2);
  for (const char* shared : {"VLLM_SERVER_DEV_MODE=1\n", "CUDA_VISIBLE_DEVICES=3,0\n"}) {
    engine.system_env["env_vars"] = shared;
    EXPECT_TRUE(fails_with("both on GPU 0", [&] { connect({engine.url()}, "nccl"); })) << shared;
  }
  EXPECT_EQ(engine.joins, 0);
  for (const char* apart : {"CUDA_VISIBLE_DEVICES=1,2,0\n", "NVIDIA_VISIBLE_DEVICES=4,5\n"}) {
    engine.system_env["env_vars"] = apart;
    connect({engine.url()}, "nccl");
    EXPECT_EQ(publish(1).engines.at(0).transport, "nccl") << apart;
    publisher.reset();
  }
}

// tests/engines runs this against a real vLLM with one worker, and gives the version of its NCCL.
TEST(RealVllm, DISABLED_TellsItsNcclAndItsGpu) {
  const EngineApi http{Address::parse(environment_variable("VLLM_URL"))};
  const Json info = identify(http, after(60)).value().info;
  const int version = std::stoi(environment_variable("VLLM_NCCL"));
  const auto join = [&](const stock::NcclTrainer& trainer) { require_nccl_peer(info, trainer); };
  EXPECT_NO_THROW(join({version, 1, true}));
  EXPECT_TRUE(fails_with("only between equal versions", [&] { join({version + 1, 1, true}); }));
  EXPECT_TRUE(fails_with("both on GPU 0", [&] { join({version, 0, true}); }));
}

// The expected size, and the offsets of all non-empty tensors, come from vLLM 0.35's own unpacker.
TEST(StockPacking, PadsAsVllmDoes) {
  std::vector<stock::NamedTensor> tensors{
      {{{"a"}, {3}, DType::kF32}},  {{{"b"}, {0}, DType::kF32}}, {{{"c"}, {9}, DType::kBF16}},
      {{{"d"}, {8}, DType::kBF16}}, {{{"e"}, {5}, DType::kU8}},  {{{"f"}, {0}, DType::kU8}}};
  EXPECT_EQ(stock::pack(tensors, 16), (std::vector<int64_t>{0, 12, 16, 48, 64, 69, 69}));
}

TEST(Sha256, GivesTheStandardsExamples) {
  const auto of = [](std::string_view text) { return sha256(std::as_bytes(std::span(text))); };
  EXPECT_EQ(of(""), "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
  EXPECT_EQ(of("abc"), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  EXPECT_EQ(of("abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq"),
            "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1");
}

}  // namespace
}  // namespace weightsync::trainer_side
