#include "cli/weights.h"

#include <set>

#include "cli/downloads.h"
#include "cli/stored_form.h"
#include "sync/base/progress.h"
#include "sync/checkpoint/integrity.h"
#include "sync/checkpoint/listing.h"
#include "sync/engines/engine_control.h"
#include "trainer_side/gathered/stock/compatibility.h"

namespace weightsync::cli {
namespace {

// A checkpoint with no exported weights is compared file by file. Two such checkpoints are equal
// only if the same ranks saved the same tensors.
Weights with_files_as_tensors(Weights weights, const CheckpointMetadata& metadata) {
  for (const auto& [name, checksum] : metadata.files) {
    if (checksum.tensors.empty()) continue;
    weights.tensors.push_back({{name}, {checksum.bytes}, DType::kU8});
    weights.digests.push_back(Digest::from_hex(checksum.tensors));
  }
  weights.unit = "files of tensors";
  return weights;
}

Weights hash_folder(const std::string& path) {
  Weights weights{path};
  if (is_a_checkpoint(path) && !std::filesystem::exists(Path(path) / kMetadataFile)) {
    weights.damage.push_back(cat(kMetadataFile, " is missing"));
  } else if (is_a_checkpoint(path)) {
    const Progress progress("Checking the files of " + path);
    const CheckpointMetadata metadata = CheckpointMetadata::read(path);
    weights.step = metadata.step;
    for (const Damage& damage : damage_in(path, metadata, {.with_exported_tensors = false}))
      weights.damage.push_back(damage.text);
    if (metadata.exported == "none") return with_files_as_tensors(std::move(weights), metadata);
  }
  try {
    const auto folder = std::make_shared<CheckpointFolder>(path);
    weights.tensors = folder->tensors;
    weights.digests = digests_in(*folder, path);
    weights.views = folder->views;
    weights.memory = folder;
    std::ranges::move(folder->damage(weights.digests), std::back_inserter(weights.damage));
    weights.config = config_in(path);
  } catch (const Error& error) {
    if (weights.damage.empty()) throw;
    weights.damage.emplace_back(error.what());
  }
  return weights;
}

Weights hash_engine(const Address& address, const CallOptions& access) {
  const Progress progress("Hashing in " + address.url());
  try {
    const Json reply =
        ask(inspection_control(address, access.token), calls::kVerify, {}, after(access.timeout));
    Weights weights{address.url(), reply.at("slots"),   reply.at("digests"), {},
                    nullptr,       load_rules_in(reply)};
    if (weights.digests.size() != weights.tensors.size()) throw Error("its answer is malformed");
    weights.config = reply.value("config", Json());
    if (!reply.at("version").is_null()) weights.step = reply["version"];
    for (const std::string name : reply.at("changed"))
      weights.damage.push_back(cat(name, " has changed since it was committed"));
    return weights;
  } catch (const std::exception& error) {
    throw restated(error, address.url() + ": ");
  }
}

}  // namespace

Weights hash(const std::string& subject, const CallOptions& access) {
  if (is_engine_address(subject)) return hash_engine(Address::parse(subject), access);
  // The tensors stay mapped after a download has been deleted.
  const LocalCheckpoint local(subject, access, LocalCheckpoint::kAll);
  Weights weights = local.with_url_in_errors([&] { return hash_folder(local.path()); });
  weights.name = local.shown();
  for (std::string& damage : weights.damage) damage = local.with_url(damage);
  return weights;
}

Json config_of(const std::string& subject, const CallOptions& access) {
  if (!is_engine_address(subject))
    return config_in(LocalCheckpoint(subject, access, LocalCheckpoint::kConfig).path());
  const Address address = Address::parse(subject);
  try {
    const Control control = inspection_control(address, access.token);
    return ask(control, calls::kSlots, {}, after(access.timeout)).config;
  } catch (const IsStock& stock) {
    const auto server = trainer_side::stock::server_for({address, access.token}, stock.identity());
    return config_json(trainer_side::stock::CompatibilityCheck(server->served()).config());
  }
}

std::vector<std::string> load_as(Weights& folder, const Weights& engine) {
  if (folder.rules || !engine.rules) return {};
  Manifest tensors = std::exchange(folder.tensors, {});
  const Digests digests = std::exchange(folder.digests, {});
  const std::vector<TensorView> views = std::exchange(folder.views, {});
  const LoadSelection selection =
      apply_load_rules(tensors, folder.config, engine.tensors, *engine.rules);
  for (const size_t i : selection.kept) {
    folder.tensors.push_back(tensors[i]);
    folder.digests.push_back(digests[i]);
    if (!views.empty()) folder.views.push_back(views[i]);
  }
  if (!selection.is_in_stored_form && !views.empty())
    to_stored_form(folder, *engine.rules->conversions);
  return selection.unexpected;
}

void fetch_values(Weights& engine, const std::vector<size_t>& wanted, const CallOptions& access) {
  int64_t budget = int64_t{4} << 30;
  std::set<size_t> taken;
  for (const size_t i : wanted) {
    if (engine.tensors[i].bytes() <= budget && taken.insert(i).second)
      budget -= engine.tensors[i].bytes();
  }
  const Source downloaded = download_from_peer(Address::parse(engine.name), access,
                                               [&](size_t i) { return taken.contains(i); });
  const auto is_as_hashed = [&](size_t i) {
    return digests_of({downloaded.tensors[i]}, {downloaded.views[i]}).front() == engine.digests[i];
  };
  if (downloaded.tensors != engine.tensors || !std::ranges::all_of(taken, is_as_hashed))
    throw Error("its weights have changed since they were hashed");
  engine.views = downloaded.views;
  engine.memory = downloaded.memory;
}

}  // namespace weightsync::cli
