#include "sync/store/format.h"

#include <iomanip>

#include "kernels/cpu/kernels.h"
#include "sync/store/blocks.h"

namespace weightsync {
namespace {

constexpr size_t kNumberDigits = 16;  // as many as an incarnation has
constexpr size_t kWriterLength = 2 * kNumberDigits + 1;
constexpr size_t kSequenceDigits = 12;
constexpr size_t kKeyLength = kWriterLength + 1 + kSequenceDigits;
constexpr std::array<std::string_view, 3> kEntrySuffixes{".anchor", ".delta", ".rollback"};
constexpr int64_t kMostStoredBytes = int64_t{1} << 50;
constexpr size_t kChecksumLength = 32;

bool has_only(std::string_view text, size_t first, size_t count, std::string_view allowed) {
  return text.size() >= first + count &&
         text.substr(first, count).find_first_not_of(allowed) == std::string_view::npos;
}

bool begins_with_writer(std::string_view text) {
  return has_only(text, 0, kNumberDigits, "0123456789") && has_only(text, kNumberDigits, 1, "-") &&
         has_only(text, kNumberDigits + 1, kNumberDigits, "0123456789abcdef");
}

// The checksum is the first field, so that it can cover the text as it is stored.
constexpr std::string_view kChecksumField = R"({"checksum":")";

std::string with_checksum(Json fields) {
  fields["format"] = kStoreFormat;
  const std::string rest = "\"," + dump_json(fields).substr(1);
  std::string text = cat(kChecksumField, cpu::digest_of_bytes(rest).hex(), rest);
  if (std::ssize(text) > kLargestStoreFile)
    throw Error(cat("the list of tensors would have more than ", kLargestStoreFile, " bytes"));
  return text;
}

template <typename Parsed>
Parsed parse_checked(std::string_view text, Parsed (*from)(const Json&)) {
  const size_t rest = kChecksumField.size() + kChecksumLength;
  if (text.size() < rest || !text.starts_with(kChecksumField) ||
      text.substr(kChecksumField.size(), kChecksumLength) !=
          cpu::digest_of_bytes(text.substr(rest)).hex()) {
    throw Error("it does not match its checksum, so it is damaged or cut short");
  }
  try {
    const Json fields = parse_json(text, "it");
    if (fields.at("format") == kStoreFormat) return from(fields);
    throw NewerFormat(
        Error::kStore,
        cat("it has format ", dump_json(fields["format"]).substr(0, 20),
            ", and this release reads format ", kStoreFormat, ". Upgrade weightsync"));
  } catch (const Json::exception& error) {
    throw Error(cat("it is malformed: ", error.what()));
  }
}

int64_t count_in(const Json& number, int64_t most) {
  if (!number.is_number_unsigned() || number.get<uint64_t>() > static_cast<uint64_t>(most))
    throw Error("it has a number that is out of range");
  return number;
}

std::string key_in(const Json& text) {
  if (!is_key(text)) throw Error("it names something that is not a version's key");
  return text;
}

StoredDelta delta_from(const Json& fields) {
  StoredDelta delta{key_in(fields.at("key")), fields.at("base")};
  int64_t total = 0;
  for (const Json& part : fields.at("parts")) {
    const int64_t bytes = count_in(part.at("bytes"), kMostStoredBytes - total);
    delta.parts.push_back({count_in(part.at("blocks"), bytes / kBlockEntryBytes), bytes});
    total += bytes;
  }
  return delta;
}

VersionRecord record_from(const Json& fields) {
  const StoreEntry own{key_in(fields.at("key"))};
  VersionRecord record{.key = own.key,
                       .version = {count_in(fields.at("step"), INT64_MAX), own.incarnation(),
                                   own.sequence(), fields.at("digest")},
                       .run_id = fields.at("run_id"),
                       .in_flight = in_flight_named(fields.at("in_flight").get<std::string>()),
                       .drain_timeout = fields.at("drain_timeout"),
                       .anchor = key_in(fields.at("anchor"))};
  require_seconds("its drain_timeout", record.drain_timeout);
  if (std::ssize(fields.at("deltas")) > 2 * kMostAnchorEvery) throw Error("it has too many deltas");
  std::string last;
  for (const Json& delta : fields["deltas"]) {
    const std::string& key = record.deltas.emplace_back(delta_from(delta)).key;
    if (std::exchange(last, key) >= key) throw Error("its deltas are out of order");
  }
  if ((last.empty() ? record.anchor : last) != record.key || record.anchor > record.key)
    throw Error("its deltas do not lead to it");
  record.digests = digests_from_base64(fields.at("digests"));
  return record;
}

AnchorIndex index_from(const Json& fields) {
  AnchorIndex index{.adapter = fields.at("adapter"), .files = fields.at("files")};
  for (const std::string& file : index.files) {
    if (!stays_inside(file)) throw Error("it names a file outside its folder");
  }
  Manifest& manifest = index.tensors.manifest;
  int64_t total = 0;
  for (const Json& tensor : fields.at("tensors")) {
    const TensorInfo& info = manifest.emplace_back(tensor.get<TensorInfo>());
    if (info.count() > (kMostStoredBytes - total) / size_of(info.dtype))
      throw Error("its tensors are larger than any model");
    total += info.bytes();
    AnchorIndex::Place& place = index.places.emplace_back();
    if (info.is_kept) continue;
    place = {static_cast<size_t>(count_in(tensor.at("file"), INT64_MAX)),
             count_in(tensor.at("offset"), kMostStoredBytes)};
    if (place.file >= index.files.size()) throw Error(cat(info.name(), " is in no file"));
  }
  check_names(manifest);
  const Json& model = fields.at("model");
  if (!model.is_null()) {
    index.tensors.conversions = std::make_shared<Conversions>(
        Conversions{.holder = model.at("is_module") ? Conversions::kModule : Conversions::kDict,
                    .adapters = model.at("adapters"),
                    .wrappers = model.at("wrappers")});
  }
  index.tensors.config = config_from(fields.at("config"));
  return index;
}

}  // namespace

std::string writer_name(int64_t number, const std::string& incarnation) {
  std::string name = cat(std::setfill('0'), std::setw(kNumberDigits), number, "-", incarnation);
  if (name.size() != kWriterLength) throw Error("the store has run out of numbers for writers");
  return name;
}

int64_t writer_number_in(const std::string& name) {
  return begins_with_writer(name) ? std::stoll(name.substr(0, kNumberDigits)) : 0;
}

std::string key_of(const std::string& writer, uint64_t sequence) {
  return cat(writer, "-", std::setfill('0'), std::setw(kSequenceDigits), sequence);
}

bool is_key(const std::string& text) {
  return text.size() == kKeyLength && begins_with_writer(text) && text[kWriterLength] == '-' &&
         has_only(text, kWriterLength + 1, kSequenceDigits, "0123456789");
}

std::optional<StoreEntry> StoreEntry::named(const std::string& name) {
  const std::string key = name.substr(0, kKeyLength);
  const auto* const found = std::ranges::find(kEntrySuffixes, name.substr(key.size()));
  if (!is_key(key) || found == kEntrySuffixes.end()) return std::nullopt;
  return StoreEntry{key, static_cast<Kind>(found - kEntrySuffixes.begin())};
}

std::string StoreEntry::path() const {
  return cat(kVersionsFolder, "/", key, kEntrySuffixes.at(kind));
}

std::string StoreEntry::writer() const {
  return key.substr(0, kWriterLength);
}

std::string StoreEntry::incarnation() const {
  return key.substr(kNumberDigits + 1, kNumberDigits);
}

uint64_t StoreEntry::sequence() const {
  return std::stoull(key.substr(kWriterLength + 1));
}

std::string StoredDelta::path_of(size_t part) const {
  return cat(kDeltasFolder, "/", key, "/part-", part);
}

int64_t StoredDelta::bytes() const {
  int64_t total = 0;
  for (const DeltaPart& part : parts) total += part.bytes;
  return total;
}

int64_t total_bytes(std::span<const StoredDelta> deltas) {
  int64_t total = 0;
  for (const StoredDelta& delta : deltas) total += delta.bytes();
  return total;
}

VersionRecord VersionRecord::parse(std::string_view text) {
  return parse_checked(text, record_from);
}

std::string VersionRecord::text() const {
  return with_checksum({{"key", key},
                        {"step", version.step},
                        {"digest", version.digest},
                        {"run_id", run_id},
                        {"in_flight", kInFlightNames.at(static_cast<size_t>(in_flight))},
                        {"drain_timeout", drain_timeout},
                        {"anchor", anchor},
                        {"deltas", deltas},
                        {"digests", digests_in_base64(digests)}});
}

std::span<const StoredDelta> VersionRecord::deltas_after_anchor() const {
  return {std::ranges::upper_bound(deltas, anchor, {}, &StoredDelta::key), deltas.end()};
}

std::optional<std::span<const StoredDelta>> VersionRecord::deltas_from(
    const std::string& digest) const {
  if (digest == version.digest) return std::span<const StoredDelta>();
  for (size_t i = deltas.size(); i-- > 0;) {
    if (deltas[i].base == digest) return std::span(deltas).subspan(i);
  }
  return std::nullopt;
}

AnchorIndex AnchorIndex::parse(std::string_view text) {
  return parse_checked(text, index_from);
}

std::string AnchorIndex::text() const {
  Json listed = tensors.manifest;
  for (size_t i = 0; i < places.size(); ++i) {
    if (!tensors.manifest[i].is_kept)
      listed[i].update({{"file", places[i].file}, {"offset", places[i].offset}});
  }
  Json model;
  if (const SharedConversions& given = tensors.conversions) {
    model = {{"is_module", given->holder == Conversions::kModule},
             {"adapters", given->adapters},
             {"wrappers", given->wrappers}};
  }
  return with_checksum({{"tensors", std::move(listed)},
                        {"files", files},
                        {"config", config_json(tensors.config)},
                        {"model", std::move(model)},
                        {"adapter", adapter}});
}

std::string path_in_anchor(const std::string& key, const std::string& file) {
  return cat(kAnchorsFolder, "/", key, "/", file);
}

}  // namespace weightsync
