// Tests stores, from ranks that are threads to engines with several workers, on any device.
#include "tests/support/failure.h"
#include "tests/trainer_side/ranks.h"
#include "tests/trainer_side/sliced_engine.h"

namespace weightsync::trainer_side {
namespace {

// A folder's objects, which a test can watch, slow down and fail.
class WatchedObjects final : public ObjectStorage {
 public:
  explicit WatchedObjects(const std::string& folder)
      : ObjectStorage(folder), inner_(folder_objects(folder)) {}

  std::function<void(const std::string& name)> before_change = [](const std::string& /*name*/) {};
  std::atomic<int64_t> bytes_read = 0;

 protected:
  std::vector<std::string> list_names(const std::string& folder) override {
    return inner_->list(folder);
  }
  void read_object(const std::string& name, int64_t offset, int64_t most,
                   const Place& place) override {
    const std::string text = inner_->read_some(name, offset, most);
    bytes_read += std::ssize(text);
    std::ranges::copy(std::as_bytes(std::span(text)), place(std::ssize(text)).begin());
  }
  void write_object(const std::string& name, int64_t size, const Fill& fill) override {
    before_change(name);
    inner_->write(name, size, fill);
  }
  void remove_tree(const std::string& name) override {
    before_change(name);
    inner_->remove(name);
  }

 private:
  std::shared_ptr<ObjectStorage> inner_;
};

class Stores : public testing::TestWithParam<Ends> {
 protected:
  void TearDown() override { std::filesystem::remove_all(folder); }

  static bool comes_to_serve(const server_side::Receiver& receiver, int64_t step) {
    for (const Deadline deadline = after(30); Clock::now() < deadline;) {
      const Json status = ask(receiver.control(), calls::kStatus, {}, deadline);
      if (status["version"] == step && status["follow"]["behind"] == false) return true;
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    return false;
  }

  const std::string folder = cat(testing::TempDir(), "weightsync-store-", random_key());
};

TEST_P(Stores, BringEachSlotItsBitsWhateverTheShardingOnEitherSide) {
  for (int seed = 0; seed < 6; ++seed) {
    SCOPED_TRACE(cat("seed ", seed));
    Chance chance(seed);
    Manifest tensors = any_tensors(chance);
    tensors.push_back({{"several blocks"}, {chance.between(2, 3), 301, 577}, DType::kI16});
    std::vector<Values> versions = versions_of(tensors, 8, chance);
    const std::string own = cat(folder, "/", seed);
    const SwapMode swap = seed % 3 == 0 ? SwapMode::kFlip : SwapMode::kCopy;
    const SlicedEngine engine(tensors, swap, GetParam().engine(), chance, own);
    on_ranks(1 + seed / 2, [&](Group& group, SocketGroup& /*socket_group*/) {
      Values* values = versions.data();
      const ModelSource model = describe(tensors, values, group, GetParam().trainer(group.rank()));
      Publisher publisher({std::shared_ptr<void>(), &group}, model,
                          {.store = {.access = {own}, .anchor_every = 5}});
      for (int step = 0; step < std::ssize(versions); ++step) {
        values = &versions[step];
        const Report report =
            publisher.publish(model, step, false)->wait(Update::kUntilAll, after(60)).value();
        EXPECT_EQ(report.stored, step % 5 == 0 ? "anchor" : "delta") << "step " << step;
        // The engine takes the steps between these as they come, or several at once.
        if (group.rank() > 0 || (step > 1 && step < 7)) continue;
        EXPECT_TRUE(comes_to_serve(engine.coordinator().receiver, step));
        EXPECT_TRUE(engine.holds(tensors, *values)) << "step " << step;
      }
      publisher.close(true);
    });
    const Json totals = engine.coordinator().ask(calls::kStatus)["totals"];
    EXPECT_EQ(totals["failures"], 0);
    const SlicedEngine late(tensors, swap, GetParam().engine(), chance, own);
    EXPECT_TRUE(comes_to_serve(late.coordinator().receiver, 7));
    EXPECT_TRUE(late.holds(tensors, versions.back()));
  }
}

class StoresOnCpu : public Stores {};

TEST_F(StoresOnCpu, AWriterThatDiesAtAnyChangeLeavesOnlyWholeVersions) {
  Chance chance(1);
  const Manifest tensors = any_tensors(chance);
  std::vector<Values> versions = versions_of(tensors, 6, chance);
  for (int last = 1;; ++last) {
    SCOPED_TRACE(cat("change ", last));
    const std::string own = cat(folder, "/", last);
    const auto objects = std::make_shared<WatchedObjects>(own);
    std::atomic<int> made = 0;
    objects->before_change = [&](const std::string& /*name*/) {
      if (made++ >= last) throw Error("it has died");
    };
    on_ranks(2, [&](Group& group, SocketGroup& /*socket_group*/) {
      Values* values = versions.data();
      const ModelSource model = describe(tensors, values, group, Device());
      Publisher publisher({std::shared_ptr<void>(), &group}, model,
                          {.store = {.anchor_every = 2, .keep_last = 2, .objects = objects}});
      failure_of([&] {
        for (int step = 0; step < std::ssize(versions); ++step) {
          values = &versions[step];
          publisher.publish(model, step, false)->wait(Update::kUntilAll, after(60));
        }
      });
    });
    const Store store(folder_objects(own));
    // Each visible version in turn becomes the newest.
    for (auto entries = store.entries(); !entries.empty(); entries.pop_back()) {
      const int64_t step = store.record_of(entries.back()).version.step;
      const SlicedEngine engine(tensors, SwapMode::kFlip, Device(), chance, own);
      ASSERT_TRUE(comes_to_serve(engine.coordinator().receiver, step));
      ASSERT_TRUE(engine.holds(tensors, versions[step]));
      store.objects().remove(entries.back().path());
    }
    if (made > last) continue;
    EXPECT_GT(last, 25);
    return;
  }
}

TEST_F(StoresOnCpu, ASlowStoreMakesTheThirdPublishWait) {
  Chance chance(2);
  const Manifest tensors = any_tensors(chance);
  std::vector<Values> versions = versions_of(tensors, 3, chance);
  Values* values = versions.data();
  const auto group = std::make_shared<SingleRankGroup>();
  const ModelSource model = describe(tensors, values, *group, Device());
  const auto objects = std::make_shared<WatchedObjects>(folder);
  Publisher publisher(group, model, {.store = {.objects = objects}});
  std::promise<void> may_write;
  objects->before_change = [allowed = may_write.get_future().share()](const auto& /*name*/) {
    allowed.wait();
  };
  const std::shared_ptr<Update> first = publisher.publish(model, 0, false);
  values = &versions[1];
  publisher.publish(model, 1, false);
  values = &versions[2];
  auto third = std::async(std::launch::async, [&] { return publisher.publish(model, 2, false); });
  EXPECT_EQ(third.wait_for(std::chrono::milliseconds(200)), std::future_status::timeout);
  EXPECT_FALSE(first->done());
  may_write.set_value();
  EXPECT_EQ(third.get()->wait(Update::kUntilStored, after(60)).value().stored, "delta");
  publisher.close(true);
}

TEST_F(StoresOnCpu, AWorkerReadsOnlyItsRows) {
  Chance chance(3);
  const Manifest tensors{{{"rows"}, {4096, 4096}, DType::kI16}};
  std::vector<Values> versions = versions_of({tensors[0], tensors[0]}, 3, chance);
  Values* values = versions.data();
  const auto group = std::make_shared<SingleRankGroup>();
  const ModelSource model = describe(tensors, values, *group, Device());
  Publisher publisher(group, model, {.store = {.access = {folder}}});
  int64_t stored = 0;
  for (int step = 0; step < 2; ++step) {
    values = &versions[step];
    stored += publisher.publish(model, step, false)
                  ->wait(Update::kUntilAll, after(60))
                  .value()
                  .bytes_stored;
  }
  class Counting final : public ChunkSink {
   public:
    bool adopt(const Chunk& /*chunk*/, const std::shared_ptr<MappedSnapshot>& /*mapped*/) override {
      return false;
    }
    std::byte* reserve(const Chunk& chunk) override { return &bytes.at(chunk.offset); }
    void mark_written(const Chunk& /*chunk*/) override {}
    void take_delta(const Chunk& /*chunk*/, int64_t /*size*/, const Read& /*read*/) override {}
    gpu::SharedEvent copy(std::span<const Chunk> /*chunks*/,
                          const std::shared_ptr<Memory>& /*from*/,
                          const gpu::Event* /*ready*/) override {
      return nullptr;
    }
    void settle(Deadline /*deadline*/) override {}

    std::vector<std::byte> bytes = std::vector<std::byte>(size_t{1024} * 8192);
  } sink;
  const auto objects = std::make_shared<WatchedObjects>(folder);
  const Store store(objects);
  const VersionRecord record = store.record_of(store.entries().back());
  const RegionMap quarter(tensors[0].shape, {{1000, 0}, {1024, 4096}});
  read_slices(store, {record.anchor, true, record.deltas, {0}}, {&quarter, 1}, sink);
  EXPECT_TRUE(
      std::equal(sink.bytes.begin(), sink.bytes.end(), &versions[1][0][size_t{1000} * 8192]));
  EXPECT_LT(objects->bytes_read, stored / 4 + stored / 1000);
  publisher.close(true);
}

INSTANTIATE_TEST_SUITE_P(Each, Stores, testing::ValuesIn(kEnds), name_of_ends);

}  // namespace
}  // namespace weightsync::trainer_side
