#include "trainer_side/store/store_consumer.h"

#include "sync/collective/deferred_error.h"

namespace weightsync::trainer_side {
namespace {

// A network file system may show another host's new file late.
constexpr double kSecondsToAppear = 10;

}  // namespace

// The number follows all earlier writers', whatever the clocks say. The clock only keeps the order
// right if the store's listing is stale.
std::string StoreConsumer::register_writer(const std::string& incarnation) {
  ObjectStorage& objects = store_->objects();
  objects.require_bucket();
  store_->require_no_checkpoints();
  int64_t number = unix_milliseconds();
  for (const std::string& writer : objects.list(kWritersFolder))
    number = std::max(number, writer_number_in(writer) + 1);
  if (const std::vector<StoreEntry> entries = store_->entries(); !entries.empty()) {
    store_->require_same_run(entries.back(), settings_.run_id);
    number = std::max(number, writer_number_in(entries.back().key) + 1);
  }
  std::string name = writer_name(number, incarnation);
  objects.write(cat(kWritersFolder, "/", name), name);
  return name;
}

void StoreConsumer::open(const std::string& incarnation, Settings settings) {
  if (!is_set()) return;
  settings_ = std::move(settings);
  store_ =
      std::make_shared<Store>(options_.objects ? options_.objects : objects_at(options_.access));
  name_ = group_.broadcast_result(
      [&] { return group_.rank() == 0 ? Json(register_writer(incarnation)) : Json(); });
  group_.run_on_all([&] {
    const Deadline deadline = after(std::min(options_.access.timeout, kSecondsToAppear));
    const auto look = [&] { store_->objects().read_all(cat(kWritersFolder, "/", name_), 1024); };
    while (const std::optional<Error> failure = failure_of(look)) {
      if (Clock::now() >= deadline) {
        throw Error(Error::kStore,
                    cat("every rank writes to the store, but rank ", group_.rank(),
                        " does not see what rank 0 has written there (", failure->what(),
                        "). Give a URL, or a folder that all hosts share"));
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      check_interrupt();
    }
  });
  connect();
}

void StoreConsumer::connect() {
  if (is_set()) writer_ = std::make_shared<VersionWriter>(group_, store_, name_, options_);
}

CaptureRequest StoreConsumer::request(const PublishCall& call) {
  if (!call.stores) return {};
  const std::string key = call.global->schema_key + call.schema->hash;
  if (key != schema_key_) {
    schema_ = stored_schema(call.global->model, call.schema, {}, settings_.keeps_fp8);
    schema_key_ = key;
  }
  return {.global = call.global,
          .schema = schema_,
          .needs_snapshot = true,
          .delta = {settings_.takes_deltas ? kDensestDelta : 0},
          .is_for_store = true};
}

void StoreConsumer::take(const PublishCall& call, std::shared_ptr<const HeldVersion> captured) {
  const int64_t step = call.header.step;
  VersionToStore given{.held = std::move(captured),
                       .record = {.run_id = settings_.run_id,
                                  .in_flight = settings_.in_flight,
                                  .drain_timeout = settings_.drain_timeout},
                       .config = call.global->model.config};
  const auto refusal = failure_of([&] {
    group_.run_on_all([&] {
      if (group_.rank() != 0 || !settings_.sidecars) return;
      given.sidecars = settings_.sidecars(*schema_);
      given.sidecars.is_trainable_only = false;
      require_sidecar_names(given.sidecars.files);
    });
  });
  if (refusal) return call.update->finish(Update::kStored, cannot_store(step, *refusal));
  call.update->begin(Update::kStored);
  auto work = [this, step, update = call.update, known = call.version, writer = writer_,
               held = std::move(given),
               before = writes_.empty() ? std::shared_future<void>() : writes_.back()]() mutable {
    const Interrupt::Scope scope(&cancelled_);
    if (before.valid()) std::exchange(before, {}).wait();
    const Clock::time_point start = Clock::now();
    std::optional<Error> failure;
    try {
      VersionToStore version = std::move(held);
      version.record.version = known.get();
      failure = refusal_of(*version.held, step);
      const auto written = failure ? VersionWriter::Written() : writer->write(std::move(version));
      update->amend([&](Report& report) {
        if (!failure) report.stored = written.is_anchor ? "anchor" : "delta";
        report.bytes_stored = written.bytes;
        report.phases["store"] = seconds_since(start);
      });
    } catch (const std::exception& error) {
      failure = cannot_store(step, error);
    }
    update->finish(Update::kStored, failure);
    if (!failure) writer->prune();
    writer.reset();
  };
  writes_.push_back(std::async(std::launch::async, std::move(work)));
}

void StoreConsumer::add_status(RankStatus& status) const {
  status.fleet.lost_ranks |= writer_ && writer_->has_lost_ranks();
}

void StoreConsumer::wait_until_left(size_t writes) {
  for (; writes_.size() > writes; writes_.pop_front()) await(writes_.front());
}

void StoreConsumer::close(bool leaves) {
  std::exception_ptr left_for_pruning;
  if (leaves && store_ && group_.rank() == 0)
    attempt(left_for_pruning, [&] { store_->objects().remove(cat(kWritersFolder, "/", name_)); });
  writer_.reset();
  store_.reset();
}

}  // namespace weightsync::trainer_side
