// When "auto" takes rdma. The card is a stand-in, and NIXL is real.
#include "tests/support/failure.h"
#include "tests/support/stand_in/stand_in.h"
#include "tests/trainer_side/ranks.h"
#include "tests/trainer_side/sliced_engine.h"

namespace weightsync::trainer_side {
namespace {

class RdmaChoice : public testing::Test {
 protected:
  void TearDown() override {
    stand_in::pretend_rdma_card(false);
    stand_in::limit_rdma_registration(SIZE_MAX);
  }

  // Sends a version from two ranks on these hosts to an engine on host 0.
  static EngineReport report_from(std::array<Locality, 2> hosts, bool on_gpu) {
    Chance chance(0);
    const Manifest tensors = any_tensors(chance);
    Values values = versions_of(tensors, 1, chance)[0];
    const Ends ends{on_gpu, on_gpu};
    const TestEngine engine(TestEngine::whole(tensors), ends.engine(), {}, {}, 0);
    EngineReport report;
    on_ranks(2, [&](Group& group, SocketGroup& /*socket_group*/) {
      Values* current = &values;
      const ModelSource source = describe(tensors, current, group, ends.trainer(group.rank()));
      Publisher publisher({&group, [](Group*) {}}, source,
                          {.urls = {engine.url()}, .locality = hosts.at(group.rank())});
      const auto done = publisher.publish(source, 1, false)->wait(Update::kUntilAll, after(600));
      if (group.rank() == 0) report = done.value().engines.at(0);
    });
    for (size_t i = 0; i < tensors.size(); ++i) EXPECT_EQ(engine.bytes(i), values[i]);
    return report;
  }
};

TEST_F(RdmaChoice, WithACardItCarriesWhatCrossesHosts) {
  stand_in::pretend_rdma_card(true);
  for (const bool on_gpu : {false, true}) {
    const EngineReport far = report_from({1, 1}, on_gpu);
    EXPECT_EQ(far.transport, "rdma");
    EXPECT_TRUE(far.backend.starts_with("UCX on "));
    const std::string near = on_gpu ? "cuda_ipc" : "shm";
    EXPECT_EQ(report_from({0, 1}, on_gpu).transport, near + "+rdma");
    EXPECT_EQ(report_from({0, 0}, on_gpu).transport, near);
  }
}

TEST_F(RdmaChoice, ALimitOnLockedMemoryIsFoundWhenConnecting) {
  stand_in::pretend_rdma_card(true);
  stand_in::limit_rdma_registration(64 << 20);
  const EngineReport report = report_from({1, 1}, false);
  EXPECT_NE(report.transport, "rdma");
  EXPECT_NE(report.notes.at(0).find("ulimit -l"), std::string::npos);
}

TEST_F(RdmaChoice, ASnapshotThatCannotBeRegisteredIsNamedAndTheNextVersionGoesAnotherWay) {
  stand_in::pretend_rdma_card(true);
  stand_in::limit_rdma_registration(16 << 20);
  TestTrainer trainer(5'000'000);
  const TestEngine engine(trainer.manifest, Device());
  trainer.connect({.urls = {engine.url()}, .locality = 1});
  EXPECT_TRUE(fails_with("GPUDirect", [&] { trainer.deliver(1); }));
  EXPECT_EQ(trainer.deliver(2).engines.at(0).transport, "tcp");
  EXPECT_TRUE(trainer.is_served_by(engine, 2));
  trainer.publisher.reset();
}

TEST_F(RdmaChoice, WithNoCardItIsNeitherTakenNorMentioned) {
  if (rdma_transport().has_rdma_card()) GTEST_SKIP() << "this host has a card";
  const EngineReport mixed = report_from({0, 1}, false);
  EXPECT_EQ(mixed.transport, "shm+tcp");
  EXPECT_EQ(mixed.backend, "");
  for (const std::string& note : mixed.notes) EXPECT_EQ(note.find("rdma"), std::string::npos);
}

}  // namespace
}  // namespace weightsync::trainer_side
