#include <iostream>

#include "cli/commands.h"
#include "sync/checkpoint_folder.h"
#include "sync/engine_control.h"
#include "sync/integrity.h"
#include "sync/run_folder.h"

namespace weightsync::cli {
namespace {

// A folder or an engine, hashed anew.
struct Weights {
  std::string name;
  Manifest tensors;
  std::vector<std::string> digests;
  std::optional<LoadRules> rules;  // of an engine
  std::optional<int64_t> step;     // if there are digests to check against
  std::vector<std::string> damage;
  std::string unit = "tensors";
};

// With no export, two checkpoints are equal only if the same ranks saved the same tensors.
Weights with_files_as_tensors(Weights weights, const Record& record) {
  for (const auto& [name, stamp] : record.files) {
    if (stamp.tensors.empty()) continue;
    weights.tensors.push_back({{name}, {stamp.bytes}, DType::kU8});
    weights.digests.push_back(stamp.tensors);
  }
  weights.unit = "files of tensors";
  return weights;
}

Weights hash_folder(const std::string& path) {
  Weights weights{path};
  if (is_a_checkpoint(path) && !std::filesystem::exists(Path(path) / kRecordFile)) {
    weights.damage.push_back(cat(kRecordFile, " is missing"));
  } else if (is_a_checkpoint(path)) {
    const Record record = Record::read(path);
    weights.step = record.step;
    for (const Damage& damage : damage_in(path, record, {.with_exported_tensors = false}))
      weights.damage.push_back(damage.text);
    if (record.exported == "none") return with_files_as_tensors(std::move(weights), record);
  }
  try {
    const CheckpointFolder folder(path);
    weights.tensors = folder.tensors;
    weights.digests = digests_of(folder.tensors, folder.views);
    std::ranges::move(folder.damage(weights.digests), std::back_inserter(weights.damage));
  } catch (const Error& error) {
    if (weights.damage.empty()) throw;
    weights.damage.emplace_back(error.what());
  }
  return weights;
}

Weights hash_engine(const Address& address, const Access& access) {
  try {
    const Json reply = engine_control(address, access.token)(
        "verify", {{"timeout", access.timeout * 0.9}}, after(access.timeout));
    Weights weights{address.url(), reply.at("slots"), reply.at("digests"), load_rules_in(reply)};
    if (weights.digests.size() != weights.tensors.size()) throw Error("its answer is malformed");
    if (!reply.at("version").is_null()) weights.step = reply["version"];
    for (const std::string name : reply.at("changed"))
      weights.damage.push_back(cat(name, " has changed since it was committed"));
    return weights;
  } catch (const std::exception& error) {
    throw restated(error, address.url() + ": ");
  }
}

Weights hash(const std::string& subject, const Access& access) {
  return is_url(subject) ? hash_engine(Address::parse(subject), access) : hash_folder(subject);
}

// Leaves what the engine would load of a folder, under the engine's names.
void load_as(Weights& folder, const Weights& engine) {
  if (folder.rules || !engine.rules) return;
  Manifest tensors = std::exchange(folder.tensors, {});
  const std::vector<std::string> digests = std::exchange(folder.digests, {});
  for (const size_t i : apply_load_rules(tensors, engine.tensors, *engine.rules)) {
    folder.tensors.push_back(tensors[i]);
    folder.digests.push_back(digests[i]);
  }
}

// A tied tensor matches under any of its names, as files may store only one.
void compare(const Weights& a, const Weights& b, bool values, std::vector<std::string>& lines) {
  const auto in_b = positions_of(b.tensors);
  for (size_t i = 0; i < a.tensors.size(); ++i) {
    const TensorInfo& ours = a.tensors[i];
    bool matched = false;
    for (const std::string& name : ours.names) {
      const auto found = in_b.find(name);
      matched = matched || found != in_b.end();
      if (found == in_b.end() || !values || a.digests[i] == b.digests[found->second]) continue;
      const TensorInfo& theirs = b.tensors[found->second];
      lines.push_back(ours.shape == theirs.shape && ours.dtype == theirs.dtype
                          ? cat(name, " differs")
                          : cat(name, " is ", name_of(ours.dtype), " ", to_string(ours.shape),
                                " in ", a.name, " but ", name_of(theirs.dtype), " ",
                                to_string(theirs.shape), " in ", b.name));
    }
    if (!matched && ours.role != Role::kAdapter)
      lines.push_back(cat(ours.name(), " is only in ", a.name));
  }
}

void print(const std::string& headline, const std::vector<std::string>& lines) {
  std::cout << printable(headline) << '\n';
  for (const std::string& line : lines) std::cout << "  " << printable(line) << '\n';
}

std::string verdict(const Weights& weights) {
  if (!weights.damage.empty()) return "damaged";
  if (weights.step) return cat("intact, step ", *weights.step);
  return "readable, with no digests to check against";
}

}  // namespace

int verify(const std::vector<std::string>& subjects, const Access& access) {
  std::vector<Weights> all;
  bool well = true;
  for (const std::string& subject : subjects) {
    const Weights& weights = all.emplace_back(hash(subject, access));
    print(cat(weights.name, ": ", verdict(weights), " (", weights.tensors.size(), " ", weights.unit,
              ")"),
          weights.damage);
    well = well && weights.damage.empty();
  }
  if (all.size() == 2) {
    load_as(all[0], all[1]);
    load_as(all[1], all[0]);
    std::vector<std::string> differences;
    compare(all[0], all[1], true, differences);
    compare(all[1], all[0], false, differences);
    print(differences.empty() ? "equal" : "not equal", differences);
    well = well && differences.empty();
  }
  return well ? 0 : 1;
}

}  // namespace weightsync::cli
