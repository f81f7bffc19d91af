#include "trainer_side/publisher.h"

#include <numeric>

namespace weightsync::trainer_side {
namespace {

// The indices of Flags. The first three are the background's progress.
enum Flag : uint8_t { kRunning, kFailed, kReported, kLeased, kRecastLeased, kLost };
constexpr uint64_t kLostLink = 1;
constexpr uint64_t kLostCrew = 2;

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
  const std::string mine = cat("dtype=", options.encoding.text(), ", transport=", options.transport,
                               ", checkpoint dtype=", options.checkpoint_encoding.text());
  const std::string first = group.ask([&] { return Json(mine); });
  group.agree([&] {
    if (mine != first)
      throw Error(cat("rank ", group.rank(), " has ", mine, ", but rank 0 ", first));
    options.encoding.check();
    options.checkpoint_encoding.check();
  });
}

Background::Progress progress_in(const Flags& flags) {
  return {flags[kRunning], flags[kFailed], flags[kReported]};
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
      recast_snapshots_(capture_crew_, capturers_),
      background_(options_.timeout) {
  capture_crew_.set_patience(options_.timeout + kGraceSeconds);
  if (trainer_->waits_for_gpu()) {
    const auto crew = std::make_shared<Crew>(*trainer_, after(options_.timeout));
    crew->set_patience(options_.timeout + options_.connect_timeout + kGraceSeconds);
    group_ = crew;
  }
  const Roll roll = call_roll(*group_, {.call = Intent::kConnect}, describe, {}, &stages_);
  const Deal covers_the_model(roll.model, roll.positions, Deal::kDealtOut);
  require_same_options(*group_, options_);
  group_->agree([&] { transports_from(roll.model.device, options_.transport); });
  // Before any engine is taken over.
  if (options_.checkpoint_encoding.dtype) own_form(roll.model, options_.checkpoint_encoding);
  incarnation_ = group_->ask([] { return Json(random_key().substr(0, 16)); });
  std::vector<Engine> engines = list_engines(*group_, options_);
  fleet_ = std::make_unique<Fleet>(std::move(engines), options_.transport,
                                   Credentials{incarnation_, options_.is_push, options_.force});
  background_.connect(*group_);
  const auto failure = failure_of([&] {
    fleet_->connect(*group_, roll, options_.encoding, after(options_.connect_timeout),
                    options_.check_interrupt);
  });
  if (failure) throw restated(*failure, fleet_->empty() ? "" : "cannot publish to ");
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

Flags Publisher::flags() const {
  const auto [running, failed, reported] = background_.progress();
  Flags flags{running, failed, reported};
  flags[kLeased] = snapshots_.leased();
  flags[kRecastLeased] = recast_snapshots_.leased();
  if (fleet_->has_lost_a_link()) flags[kLost] |= kLostLink;
  if (background_.is_cut_off()) flags[kLost] |= kLostCrew;
  return flags;
}

Roll Publisher::open_call(const Intent& intent, const Describe& describe) {
  // With one delivery and one save at most behind us, the pool of snapshots stays small.
  background_.wait(1);
  const auto checked = [&] {
    if (intent.save != 0 && group_->rank() == 0 && options_.checkpoints.empty()) {
      throw Error(Error::kCheckpoint,
                  "there is no folder to save to. Give the Publisher one as checkpoints=");
    }
    return describe();
  };
  Roll roll = call_roll(*group_, intent, checked, flags(), &stages_);
  snapshots_.note_leases(roll.flags[kLeased]);
  recast_snapshots_.note_leases(roll.flags[kRecastLeased]);
  if (std::exchange(devices_hash_, roll.devices_hash) != roll.devices_hash)
    capturers_.on_gpu.release();
  if ((roll.flags[kLost] & kLostCrew) != 0) {
    background_.connect(*group_);
  }
  if ((roll.flags[kLost] & kLostLink) != 0) fleet_->drop_lost_links(*group_, snapshots_);
  return roll;
}

Attempt Publisher::attempt(Snapshots& pool, const Roll& roll, const SharedForm& form,
                           Placement placement, Captures& captures) {
  Snapshots::Capture made;
  const auto capture = [&] { made = pool.capture(roll, form, placement); };
  std::optional<Error> failure = failure_of(capture);
  if (failure && roll.model.device.is_gpu() && background_.has_saves()) {
    // The card may have no room for a snapshot beside the one that is being saved.
    background_.wait(0);
    const std::vector<uint64_t> leased = group_->gather(pool.leased());
    pool.note_leases(std::reduce(leased.begin(), leased.end(), uint64_t{0}, std::bit_or()));
    failure = failure_of(capture);
  }
  if (made.judge) captures.judges.push_back(std::move(made.judge));
  return {made.captured, failure};
}

SharedForm Publisher::form_to_store(const Model& model, const SharedForm& sent) {
  if (forms_.first != sent) forms_ = {sent, stored_form(model, sent, options_.checkpoint_encoding)};
  return forms_.second;
}

Captures Publisher::capture(const Roll& roll, int64_t step, bool delivers, bool saves) {
  Captures captures;
  const auto into = [&](Snapshots& pool, const SharedForm& form, Placement placement) {
    Attempt made = attempt(pool, roll, form, placement, captures);
    if (made.failure) made.failure = refused(step, *made.failure);
    return made;
  };
  const auto with_engines = [&](const std::function<void()>& check) {
    const std::optional<Error> failure = delivers ? failure_of(check) : std::nullopt;
    return failure ? std::optional(cannot_publish(step, *failure)) : std::nullopt;
  };

  const std::optional<Error> unconnected = with_engines(
      [&] { fleet_->connect(*group_, roll, options_.encoding, after(options_.timeout)); });
  const SharedForm form = fleet_->form(roll.model, options_.encoding);
  const SharedForm stored = saves ? form_to_store(roll.model, form) : nullptr;
  const bool saves_as_sent = saves && stored->hash == form->hash;

  Attempt main;
  if (saves_as_sent || (delivers ? !unconnected : !saves))
    main = into(snapshots_, form, fleet_->placement());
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
  const auto [earlier, of_a_save] = background_.settle(*group_, progress_in(roll.flags));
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
  update->amend([&](Report& report) { report = {intent.step, "", update->elapsed()}; });
  const Background::Job job = background_.identify(update, {intent.step, incarnation_, ++sequence_},
                                                   std::move(captures), !delivers);
  if (saves) start_save(job, std::move(saved));
  if (earlier) throw Error(*earlier);
  if (delivers) background_.deliver(job, std::move(sent), *fleet_, snapshots_.ids());
  if (!options_.receivers.empty()) background_.wait_for_delivery();
  return update;
}

void Publisher::start_save(const Background::Job& job, Attempt saved) {
  SaveRequest request{options_.checkpoints};
  if (!saved.failure) {
    const auto failure = failure_of([&] {
      group_->agree([&] {
        if (group_->rank() == 0 && options_.sidecars)
          request.sidecars = options_.sidecars(*saved.captured->order->form);
      });
    });
    if (failure) saved.failure = cannot_save(job.label.step, *failure);
  }
  background_.save(job, std::move(saved), std::move(request));
}

void Publisher::close(bool collective) {
  if (std::exchange(closed_, true)) return;
  background_.wait(0);
  const Flags mine = flags();
  fleet_->disconnect();
  snapshots_.clear();
  recast_snapshots_.clear();
  capturers_.on_gpu.release();
  Alone alone;
  Group& group = collective && !out_of_step_ ? *group_ : alone;
  const Roll roll = call_roll(group, {.call = Intent::kClose}, nullptr, mine);
  if (const auto failure = background_.settle(group, progress_in(roll.flags)).failure)
    throw Error(*failure);
}

}  // namespace weightsync::trainer_side
