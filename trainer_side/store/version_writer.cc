#include "trainer_side/store/version_writer.h"

#include "sync/base/log.h"
#include "trainer_side/store/anchor.h"
#include "trainer_side/store/delta_part.h"

namespace weightsync::trainer_side {
namespace {

// The ranks wait for each other's uploads for as long as these would take, because a slow store,
// unlike a dead rank, is no reason to give up. Each call to the store has a shorter deadline.
constexpr double kSlowestUpload = 250e3;  // bytes a second
constexpr double kLongestUploadStall = 3600;

constexpr const char* kStoreTakenOver = "a newer trainer has taken the store over";

std::vector<SlotContents> basis_against(const HeldVersion& held, const Digests& base) {
  std::vector<SlotContents> basis;
  basis.reserve(base.size());
  for (size_t i = 0; i < base.size(); ++i) {
    const bool has_changes = held.delta && held.delta->base.get()[i] == base[i];
    basis.push_back(base[i] == held.digests()[i] ? SlotContents::kSame
                    : has_changes                ? SlotContents::kBase
                                                 : SlotContents::kOther);
  }
  return basis;
}

}  // namespace

// The deltas after an anchor stay below half its size. That bounds the time and the memory that a
// late reader needs for them. An anchor also gets a delta, so that engines which are up to date
// need not read the anchor.
StoreDecision decide_what_to_store(int64_t full, std::optional<int64_t> delta,
                                   std::span<const StoredDelta> since_anchor,
                                   int64_t anchor_every) {
  if (!delta || *delta > full / 2) return {};
  return {.writes_anchor = std::ssize(since_anchor) + 1 >= anchor_every ||
                           total_bytes(since_anchor) + *delta > full / 2,
          .writes_delta = true};
}

VersionWriter::VersionWriter(Group& group, std::shared_ptr<const Store> store, std::string name,
                             const StoreOptions& options)
    : store_(std::move(store)),
      name_(std::move(name)),
      options_(options),
      socket_group_(group, after(options.access.timeout)),
      exchange_(
          [&]() -> SocketGroup& {
            socket_group_.set_timeout(options.access.timeout);
            return socket_group_;
          }(),
          options.access.timeout) {}

void VersionWriter::require_newest(const std::string& run_id) {
  entries_ = store_->entries();
  if (entries_.empty() || entries_.back().writer() == name_) return;
  if (entries_.back().writer() > name_) throw Error(Error::kFenced, kStoreTakenOver);
  store_->require_same_run(entries_.back(), run_id);
}

bool VersionWriter::has_anchor(const std::string& key) const {
  try {
    store_->objects().read_some(path_in_anchor(key, kAnchorFile), 0, 1);
    return true;
  } catch (const PermanentStoreError& error) {
    log::warning("the next version in the store is an anchor, as the last is gone: ", error.what());
    return false;
  }
}

VersionWriter::Written VersionWriter::write_objects(VersionToStore& version,
                                                    const std::optional<LastStored>& base) {
  VersionRecord& record = version.record;
  const BlockGrid grid(version.held->manifest());
  StoredDelta delta{record.key, base ? base->record.version.digest : ""};
  std::optional<DeltaPartBuilder> part;
  if (base) {
    socket_group_.run_on_all(
        [&] { part.emplace(exchange_, grid, socket_group_.rank(), socket_group_.size()); });
    delta.parts = socket_group_.gather(part->size());
  }
  const auto since_anchor =
      base ? base->record.deltas_after_anchor() : std::span<const StoredDelta>();
  const StoreDecision decision =
      decide_what_to_store(grid.bytes(), base ? std::optional(delta.bytes()) : std::nullopt,
                           since_anchor, options_.anchor_every);
  Written written{decision.writes_anchor};
  record.anchor = decision.writes_anchor ? record.key : base->record.anchor;
  if (decision.writes_delta) {
    socket_group_.run_on_all([&] {
      const std::vector<std::byte> object = part->finish();
      if (!object.empty()) store_->objects().write(delta.path_of(socket_group_.rank()), object);
    });
    written.bytes += delta.bytes();
    // A record lists the deltas back to the anchor before its own.
    const auto earlier = decision.writes_anchor ? since_anchor : std::span(base->record.deltas);
    record.deltas.assign(earlier.begin(), earlier.end());
    record.deltas.push_back(std::move(delta));
  }
  part.reset();
  if (decision.writes_anchor) {
    written.bytes += write_anchor(socket_group_, exchange_, store_->objects(), *version.held,
                                  record, version.sidecars, version.config);
  }
  return written;
}

VersionWriter::Written VersionWriter::write(VersionToStore version) {
  if (fenced_) throw Error(*fenced_);
  // After a failure it is unknown what the store holds, so the next version is an anchor.
  std::optional<LastStored> base = std::exchange(last_, std::nullopt);
  const HeldVersion& held = *version.held;
  VersionRecord& record = version.record;
  record.digests = held.digests();
  record.version.digest = held.tensors->digest_of(record.digests);
  record.key = key_of(name_, record.version.sequence);
  socket_group_.set_timeout(options_.access.timeout + kLongestUploadStall +
                            static_cast<double>(total_bytes(held.manifest())) / kSlowestUpload);
  try {
    const std::pair<std::string, bool> found = socket_group_.broadcast_result([&]() -> Json {
      if (socket_group_.rank() != 0) return nullptr;
      const std::string hash = Hasher()
                                   .add(held.tensors->hash)
                                   .add(config_hash(version.config))
                                   .add(dump_json(adapter_for_loader(version.sidecars)))
                                   .hex();
      return std::pair(hash, base && base->identity == hash && has_anchor(base->record.anchor));
    });
    const auto& [identity, keeps_base] = found;
    if (!keeps_base) base.reset();
    exchange_.offer(std::make_shared<ExchangedVersion>(
        ExchangedVersion{version.held, base ? basis_against(held, base->record.digests)
                                            : std::vector<SlotContents>()}));
    socket_group_.barrier();
    Written written = write_objects(version, base);
    exchange_.offer(nullptr);
    version.held.reset();
    written.bytes +=
        socket_group_
            .broadcast_result([&]() -> Json {
              if (socket_group_.rank() != 0) return nullptr;
              require_newest(record.run_id);
              const StoreEntry entry{record.key,
                                     written.is_anchor ? StoreEntry::kAnchor : StoreEntry::kDelta};
              const std::string text = record.text();
              store_->objects().write(entry.path(), text);
              entries_.push_back(entry);
              return text.size();
            })
            .get<int64_t>();
    last_ = {std::move(record), identity};
    return written;
  } catch (const Error& error) {
    exchange_.offer(nullptr);
    if (error.kind() == Error::kFenced) fenced_ = error;
    throw;
  }
}

// The other ranks wait here, where the timeout is long, and not in the publisher's next collective.
void VersionWriter::prune() {
  if (!options_.keep_last) return;
  try {
    socket_group_.run_on_all([&] {
      if (socket_group_.rank() == 0) store_->prune(entries_, *options_.keep_last);
    });
  } catch (const std::exception& error) {
    if (socket_group_.rank() == 0)
      log::warning("old versions stay in the store until the next try: ", error.what());
  }
}

}  // namespace weightsync::trainer_side
