#include "trainer_side/publisher.h"

#include <numeric>

namespace weightsync {
namespace {

// The indices of Flags. The first three have a bit for each pending part.
enum Flag : uint8_t { kRunning, kFailed, kReported, kLeased, kRecastLeased, kLost };
constexpr uint64_t kLostLink = 1;
constexpr uint64_t kLostCrew = 2;

// How much longer ranks wait for each other than for an engine, so that its failure reaches all.
constexpr double kGraceSeconds = 5;
constexpr double kSlowestDisk = 10e6;  // bytes a second

// Collective.
std::vector<Engine> list_engines(Group& group, const PublisherOptions& options) {
  const Json urls = group.ask([&] { return group.rank() == 0 ? Json(options.urls) : Json(); });
  std::vector<Engine> engines;
  for (const std::string url : urls) {
    const Address address = Address::parse(url);
    if (std::ranges::find(engines, address.url(), &Engine::name) != engines.end()) continue;
    engines.push_back({address.url(), address.host,
                       group.rank() == 0 ? http_control(address, options.token) : nullptr});
  }
  const std::vector<size_t> counts = group.gather(options.receivers.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    for (size_t i = 0; i < counts[rank]; ++i) {
      engines.push_back({cat("receiver ", i, " of rank ", rank), "127.0.0.1",
                         rank == group.rank() ? options.receivers[i] : nullptr});
    }
  }
  return engines;
}

// Collective. Ranks that captured in different dtypes would write over each other.
void require_same_options(Group& group, const PublisherOptions& options) {
  const auto name = [](std::optional<DType> dtype) { return dtype ? name_of(*dtype) : "None"; };
  const std::string mine = cat("dtype=", name(options.dtype), ", transport=", options.transport,
                               ", checkpoint dtype=", name(options.checkpoint_dtype));
  const std::string first = group.ask([&] { return Json(mine); });
  group.agree([&] {
    if (mine != first)
      throw Error(cat("rank ", group.rank(), " has ", mine, ", but rank 0 ", first));
    for (const auto& dtype : {options.dtype, options.checkpoint_dtype}) {
      if (dtype && !is_castable(*dtype))
        throw Error(cat("dtype must be F32, BF16 or F16, not ", name_of(*dtype)));
    }
  });
}

Error cannot_publish(int64_t step, const std::exception& cause) {
  return Error::from(cause, cat("cannot publish step ", step, " to "), Error::kEngine);
}

Error cannot_save(int64_t step, const std::exception& cause) {
  return Error::from(cause, cat("cannot save step ", step, ": "), Error::kCheckpoint);
}

Error refused(int64_t step, const std::exception& cause) {
  return Error::from(cause, cat("step ", step, " was refused: "));
}

// Waits for the verdict.
std::optional<Error> refusal_of(const Captured& captured, int64_t step) {
  try {
    captured.digests();
    return std::nullopt;
  } catch (const std::exception& cause) {
    return refused(step, cause);
  }
}

// Whether the fault lies with the model, which `publish` can tell at once, and not with an engine.
bool is_refusal(const Error& error) {
  return error.kind() != Error::kEngine && error.kind() != Error::kFenced;
}

}  // namespace

Publisher::Publisher(std::shared_ptr<Group> group, const Describe& describe,
                     PublisherOptions options)
    : trainer_(std::move(group)),
      group_(trainer_),
      options_(std::move(options)),
      capture_crew_(*group_, after(options_.timeout)),
      capturers_(capture_crew_, *trainer_),
      snapshots_(capture_crew_, capturers_),
      recast_snapshots_(capture_crew_, capturers_) {
  capture_crew_.set_patience(options_.timeout + kGraceSeconds);
  if (trainer_->waits_for_gpu()) {
    const auto crew = std::make_shared<Crew>(*trainer_, after(options_.timeout));
    crew->set_patience(options_.timeout + options_.connect_timeout + kGraceSeconds);
    group_ = crew;
  }
  const Roll roll = call_roll(*group_, {.call = Intent::kConnect}, describe, {});
  const Deal covers_the_model(roll.model, roll.positions, Deal::kDealtOut);
  require_same_options(*group_, options_);
  group_->agree([&] { transports_from(roll.model.device, options_.transport); });
  incarnation_ = group_->ask([] { return Json(random_key().substr(0, 16)); });
  std::vector<Engine> engines = list_engines(*group_, options_);
  fleet_ = std::make_unique<Fleet>(std::move(engines), options_.transport,
                                   Credentials{incarnation_, options_.is_push, options_.force});
  delivery_crew_ = std::make_shared<Crew>(*group_, after(options_.timeout));
  save_crew_ = std::make_shared<Crew>(*group_, after(options_.timeout));
  const auto failure = failure_of([&] {
    fleet_->connect(*group_, roll, roll.model.manifest(), options_.dtype,
                    after(options_.connect_timeout), options_.check_interrupt);
  });
  if (failure) throw Error::from(*failure, "cannot publish to ");
}

Publisher::~Publisher() {
  wait_for_background(0);
}

std::shared_ptr<Update> Publisher::publish(const Describe& describe, int64_t step, bool save) {
  return run({Intent::kPublish, save ? 1 : 0, step}, describe);
}

std::shared_ptr<Update> Publisher::save(const Describe& describe, int64_t step) {
  return run({Intent::kSave, 1, step}, describe);
}

std::shared_ptr<Update> Publisher::run(const Intent& intent, const Describe& describe) {
  if (closed_) throw Error("the publisher is closed");
  if (out_of_step_)
    throw Error("the ranks fell out of step in an earlier call; restart the trainer");
  try {
    return capture_and_start(intent, describe);
  } catch (const GroupError&) {
    out_of_step_ = true;
    throw;
  }
}

// Every job has deadlines of its own.
void Publisher::wait_for_background(size_t saves_left) {
  if (verdicts_.valid()) verdicts_.get();
  if (delivery_.valid()) delivery_.get();
  for (; saves_.size() > saves_left; saves_.pop_front()) saves_.front().wait();
}

Flags Publisher::flags() const {
  Flags flags{};
  for (size_t i = 0; i < pending_.size(); ++i) {
    const Update::State state = pending_[i].update->state(pending_[i].part);
    if (!state.done) flags[kRunning] |= uint64_t{1} << i;
    if (state.failure) flags[kFailed] |= uint64_t{1} << i;
    if (state.reported) flags[kReported] |= uint64_t{1} << i;
  }
  flags[kLeased] = snapshots_.leased();
  flags[kRecastLeased] = recast_snapshots_.leased();
  if (fleet_->has_lost_a_link()) flags[kLost] |= kLostLink;
  if (delivery_crew_->broken() || save_crew_->broken()) flags[kLost] |= kLostCrew;
  return flags;
}

Publisher::Unreported Publisher::settle(Group& group, const Flags& flags) {
  Unreported unreported;
  const std::vector<Pending> parts = std::exchange(pending_, {});
  for (size_t i = 0; i < parts.size(); ++i) {
    const auto has = [&](Flag flag) { return (flags[flag] >> i & 1) != 0; };
    if (has(kFailed) && !has(kReported)) {
      const auto failure = failure_of([&] {
        group.agree([&] {
          if (const auto mine = parts[i].update->state(parts[i].part).failure) throw Error(*mine);
        });
      });
      if (failure) unreported.failure = joined(unreported.failure, *failure);
      unreported.of_a_save |= parts[i].part == Update::kSaved;
    } else if (!has(kFailed) && has(kRunning)) {
      pending_.push_back(parts[i]);
    }
  }
  return unreported;
}

Roll Publisher::open_call(const Intent& intent, const Describe& describe) {
  // With one delivery and one save at most behind us, the pool of snapshots stays small.
  wait_for_background(1);
  const auto checked = [&] {
    if (intent.save != 0 && group_->rank() == 0 && options_.checkpoints.empty()) {
      throw Error(Error::kCheckpoint,
                  "there is no folder to save to. Give the Publisher one as checkpoints=");
    }
    return describe();
  };
  Roll roll = call_roll(*group_, intent, checked, flags());
  snapshots_.note_leases(roll.flags[kLeased]);
  recast_snapshots_.note_leases(roll.flags[kRecastLeased]);
  if (std::exchange(devices_hash_, roll.devices_hash) != roll.devices_hash)
    capturers_.on_gpu.release();
  if ((roll.flags[kLost] & kLostCrew) != 0) {
    delivery_crew_ = std::make_shared<Crew>(*group_, after(options_.timeout));
    save_crew_ = std::make_shared<Crew>(*group_, after(options_.timeout));
  }
  if ((roll.flags[kLost] & kLostLink) != 0) fleet_->drop_lost_links(*group_, snapshots_);
  return roll;
}

Publisher::Attempt Publisher::attempt(Snapshots& pool, const Roll& roll, const Manifest& encodings,
                                      Placement placement, Captures& captures) {
  Snapshots::Capture made;
  const auto capture = [&] { made = pool.capture(roll, encodings, placement); };
  std::optional<Error> failure = failure_of(capture);
  if (failure && roll.model.device.is_gpu() && !saves_.empty()) {
    // The card may have no room for a snapshot beside the one that is being saved.
    wait_for_background(0);
    const std::vector<uint64_t> leased = group_->gather(pool.leased());
    pool.note_leases(std::reduce(leased.begin(), leased.end(), uint64_t{0}, std::bit_or()));
    failure = failure_of(capture);
  }
  if (made.judge) captures.judges.push_back(std::move(made.judge));
  return {made.captured, failure};
}

Publisher::Captures Publisher::capture(const Roll& roll, int64_t step, bool delivers, bool saves) {
  Captures captures;
  const auto into = [&](Snapshots& pool, const Manifest& encodings, Placement placement) {
    Attempt made = attempt(pool, roll, encodings, placement, captures);
    if (made.failure) made.failure = refused(step, *made.failure);
    return made;
  };
  const auto with_engines = [&](const std::function<void()>& check) {
    const std::optional<Error> failure = delivers ? failure_of(check) : std::nullopt;
    return failure ? std::optional(cannot_publish(step, *failure)) : std::nullopt;
  };

  const Manifest manifest = roll.model.manifest();
  const std::optional<Error> unconnected = with_engines(
      [&] { fleet_->connect(*group_, roll, manifest, options_.dtype, after(options_.timeout)); });
  const Manifest encodings = fleet_->encodings(manifest, options_.dtype);
  const Manifest stored =
      saves ? choose_encodings(encodings, {}, options_.checkpoint_dtype) : Manifest();
  const bool saves_as_sent = stored == encodings;

  Attempt main;
  if (saves_as_sent || (delivers ? !unconnected : !saves))
    main = into(snapshots_, encodings, fleet_->placement());
  if (saves)
    captures.saved = saves_as_sent ? main : into(recast_snapshots_, stored, Placement::kAnywhere);
  if (saves && !delivers) return captures;
  std::optional<Error> failure = unconnected ? unconnected : main.failure;
  if (!failure && !main.captured->is_early)
    failure = with_engines([&] { fleet_->require_equal_twins(*main.captured); });
  captures.sent = {failure ? nullptr : main.captured, failure};
  return captures;
}

std::shared_ptr<Update> Publisher::capture_and_start(const Intent& intent,
                                                     const Describe& describe) {
  auto update = std::make_shared<Update>();
  const Roll roll = open_call(intent, describe);
  // A failed engine never cancels a save, so an earlier one is thrown once the save has begun.
  const auto [earlier, of_a_save] = settle(*group_, roll.flags);
  const bool saves = intent.save != 0;
  if (earlier && (of_a_save || !saves)) throw Error(*earlier);
  const bool delivers = intent.call == Intent::kPublish && !fleet_->empty() && !earlier;

  Captures captures = capture(roll, intent.step, delivers, saves);
  Attempt sent = captures.sent;
  Attempt saved = captures.saved;
  if (!sent.captured && !saved.captured) {
    if (saved.failure) throw joined(earlier, *saved.failure);
    if (sent.failure && is_refusal(*sent.failure)) throw Error(*sent.failure);
  }
  ++sequence_;
  update->amend([&](Report& report) { report = {intent.step, "", update->elapsed()}; });
  const auto version = identify(update, intent.step, std::move(captures), !delivers);
  if (saves) start_save(update, intent.step, std::move(saved), version);
  if (earlier) throw Error(*earlier);
  if (delivers) start_delivery(update, intent.step, std::move(sent), version);
  if (!options_.receivers.empty() && delivery_.valid()) delivery_.wait();
  return update;
}

std::shared_future<Version> Publisher::identify(const std::shared_ptr<Update>& update, int64_t step,
                                                Captures captures, bool is_last) {
  const bool is_early = !captures.judges.empty();
  const bool ends_serving = is_early && is_last;
  if (ends_serving) {
    pending_.push_back({update, Update::kServing});
    update->begin(Update::kServing);
  }
  std::promise<Version> identified;
  const std::shared_future<Version> future = identified.get_future();
  auto job = [=, version = Version{step, incarnation_, sequence_}, leases = std::move(captures),
              identified = std::move(identified), deadline = after(options_.timeout)]() mutable {
    std::optional<Error> refusal;
    {
      const auto [sent, saved, judges] = std::move(leases);
      for (const auto& judge : judges) judge(deadline);
      for (const auto& captured : {sent.captured, saved.captured}) {
        if (captured && version.digest.empty() && !refusal_of(*captured, step))
          version.digest = version_digest(captured->manifest, captured->digests());
      }
      if (sent.captured && !saved.captured) refusal = refusal_of(*sent.captured, step);
    }
    update->amend([&](Report& report) { report.version_id = version.id(); });
    identified.set_value(version);
    if (ends_serving) update->finish(Update::kServing, refusal);
  };
  if (is_early) {
    verdicts_ = std::async(std::launch::async, std::move(job));
  } else {
    job();
  }
  return future;
}

void Publisher::start_delivery(const std::shared_ptr<Update>& update, int64_t step, Attempt sent,
                               const std::shared_future<Version>& version) {
  pending_.push_back({update, Update::kServing});
  if (sent.failure) return update->finish(Update::kServing, sent.failure);
  update->begin(Update::kServing);
  Delivery lease{std::move(sent.captured), sequence_, version, after(options_.timeout)};
  delivery_crew_->set_deadline(after(options_.timeout + kGraceSeconds));
  fleet_->start(lease, snapshots_.ids());
  delivery_ = std::async(std::launch::async, [=, this, lease = std::move(lease)]() mutable {
    std::optional<Error> failure;
    {
      const Delivery delivery = std::move(lease);
      try {
        const auto engines = fleet_->finish(*delivery_crew_, delivery);
        update->amend([&](Report& report) { report.engines = engines; });
      } catch (const std::exception& error) {
        failure = refusal_of(*delivery.captured, step).value_or(cannot_publish(step, error));
      }
    }
    update->finish(Update::kServing, failure);
  });
}

void Publisher::start_save(const std::shared_ptr<Update>& update, int64_t step, Attempt saved,
                           const std::shared_future<Version>& version) {
  pending_.push_back({update, Update::kSaved});
  SaveRequest request{options_.checkpoints};
  if (!saved.failure) {
    const auto failure = failure_of([&] {
      group_->agree([&] {
        if (group_->rank() == 0 && options_.sidecars)
          request.sidecars = options_.sidecars(saved.captured->manifest);
      });
    });
    if (failure) saved.failure = cannot_save(step, *failure);
  }
  if (saved.failure) return update->finish(Update::kSaved, saved.failure);

  update->begin(Update::kSaved);
  double patience = options_.timeout;
  for (const TensorInfo& info : saved.captured->manifest)
    patience += static_cast<double>(info.bytes()) / kSlowestDisk;
  auto job = [=, this, crew = save_crew_, request = std::move(request),
              lease = std::move(saved.captured),
              before = saves_.empty() ? std::shared_future<void>() : saves_.back()]() mutable {
    if (before.valid()) std::exchange(before, {}).wait();
    std::optional<Error> failure;
    try {
      const auto captured = std::move(lease);
      request.version = version.get();
      failure = refusal_of(*captured, step);
      crew->set_deadline(after(patience));
      const Path path =
          failure ? Path() : write_checkpoint(*crew, *captured, request, save_reader_);
      update->amend([&](Report& report) { report.checkpoint = path.string(); });
    } catch (const std::exception& error) {
      failure = cannot_save(step, error);
    }
    update->finish(Update::kSaved, failure);
  };
  saves_.push_back(std::async(std::launch::async, std::move(job)));
}

void Publisher::close(bool collective) {
  if (std::exchange(closed_, true)) return;
  wait_for_background(0);
  const Flags mine = flags();
  fleet_->disconnect();
  snapshots_.clear();
  recast_snapshots_.clear();
  capturers_.on_gpu.release();
  Alone alone;
  Group& group = collective && !out_of_step_ ? *group_ : alone;
  const Roll roll = call_roll(group, {.call = Intent::kClose}, nullptr, mine);
  if (const auto failure = settle(group, roll.flags).failure) throw Error(*failure);
}

}  // namespace weightsync
