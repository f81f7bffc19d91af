// `weightsync verify`: hashes one or two folders or engines, and reports damage and differences.
#include <iostream>

#include "cli/difference.h"
#include "cli/weights.h"
#include "kernels/cpu/parallel.h"
#include "sync/base/progress.h"
#include "sync/model/model_config.h"

namespace weightsync::cli {
namespace {

struct TensorMismatch {
  std::string tensor;
  std::string text;
  // The tensor's index on each side, if the shapes agree.
  std::optional<std::array<size_t, 2>> positions;
  std::optional<Difference> difference;
};

// A tied tensor matches under any of its names, as files may store only one.
void compare(const Weights& a, const Weights& b, bool values, std::vector<TensorMismatch>& found) {
  const auto in_b = positions_of(b.tensors);
  for (size_t i = 0; i < a.tensors.size(); ++i) {
    const TensorInfo& ours = a.tensors[i];
    bool matched = false;
    for (const std::string& name : ours.names) {
      const auto match = in_b.find(name);
      matched = matched || match != in_b.end();
      if (match == in_b.end() || !values || a.digests[i] == b.digests[match->second]) continue;
      if (a.digests[i].empty() || b.digests[match->second].empty()) continue;  // it is repacked
      const TensorInfo& theirs = b.tensors[match->second];
      found.push_back({name, ours.shape == theirs.shape && ours.dtype == theirs.dtype
                                 ? "differs"
                                 : cat("is ", name_of(ours.dtype), " ", to_string(ours.shape),
                                       " in ", a.name, " but ", name_of(theirs.dtype), " ",
                                       to_string(theirs.shape), " in ", b.name)});
      if (ours.shape == theirs.shape) found.back().positions = {i, match->second};
    }
    if (!matched && ours.role != Role::kAdapter && !ours.is_optional)
      found.push_back({ours.name(), "is only in " + a.name});
  }
}

// Measures by how much each differing tensor differs, and fetches its values from an engine if
// needed. Returns a note for each side whose values could not be fetched.
std::vector<std::string> measure(std::vector<Weights>& both, std::vector<TensorMismatch>& found,
                                 const CallOptions& access) {
  std::vector<std::string> notes;
  for (size_t side = 0; side < both.size(); ++side) {
    std::vector<size_t> wanted;
    for (const TensorMismatch& each : found) {
      if (each.positions) wanted.push_back((*each.positions)[side]);
    }
    try {
      if (both[side].rules && !wanted.empty()) fetch_values(both[side], wanted, access);
    } catch (const std::exception& error) {
      notes.push_back(cat("By how much is not known, as ", both[side].name,
                          " did not give its values: ", error.what()));
    }
  }
  if (both[0].views.empty() || both[1].views.empty()) return notes;
  Progress progress("Comparing");
  cpu::parallel_for(cpu::thread_share(), std::ssize(found), [&](int64_t i) {
    progress.set(static_cast<double>(i) / static_cast<double>(found.size()));
    TensorMismatch& each = found[i];
    if (!each.positions) return;
    const TensorView& first = both[0].views[(*each.positions)[0]];
    const TensorView& second = both[1].views[(*each.positions)[1]];
    if (first.data != nullptr && second.data != nullptr)
      each.difference = difference_between(first, second);
  });
  return notes;
}

ConfigComparison compare_settings(const Weights& a, const Weights& b,
                                  const IgnoredSettings& ignored) {
  const auto named = [&](const Weights& weights) {
    Json config = weights.config;
    // A folder has no module state.
    if (config.is_object() && !(a.rules && b.rules)) config.erase("_state");
    return NamedConfig{ignoring(config_from(config), ignored), weights.name};
  };
  return compare_configs(named(a), named(b));
}

// If an engine loads its weights by itself, as vLLM and SGLang do, only the configs can be
// compared. Returns a sentence about them, or "" if they cannot be read.
std::string remark_on_configs(const std::vector<std::string>& subjects,
                              const IgnoredSettings& ignored, const CallOptions& access) {
  std::array<Weights, 2> both;
  try {
    for (size_t i = 0; i < both.size(); ++i)
      both[i] = {.name = subjects.at(i), .config = config_of(subjects.at(i), access)};
  } catch (const std::exception&) {
    return "";  // the caller's error already says why
  }
  const auto [settings, not_compared] = compare_settings(both[0], both[1], ignored);
  std::string remark;
  for (const std::string& setting : settings)
    remark += cat(remark.empty() ? "The configs are not equal: " : "; ", setting);
  if (!remark.empty()) return remark + ".";
  return not_compared.empty() ? "The configs are equal." : not_compared;
}

Weights hash_or_compare_configs(const std::string& subject,
                                const std::vector<std::string>& subjects,
                                const IgnoredSettings& ignored, const CallOptions& access) {
  const Deadline deadline = after(access.timeout);
  try {
    return hash(subject, access);
  } catch (const Error& error) {
    CallOptions rest = access;  // do not wait twice for a silent engine
    rest.timeout = seconds_until(deadline);
    if (subjects.size() != 2 || !is_engine_address(subject) || rest.timeout <= 0) throw;
    const std::string remark = remark_on_configs(subjects, ignored, rest);
    throw Error(error.kind(), cat(error.what(), remark.empty() ? "" : ". ", remark));
  }
}

void print(const std::string& headline, const std::vector<std::string>& lines) {
  std::cout << printable(headline) << '\n';
  for (const std::string& line : lines) std::cout << "  " << printable(line) << '\n';
}

std::string integrity_text(const Weights& weights) {
  if (!weights.damage.empty()) return "damaged";
  if (weights.step) return cat("intact, step ", *weights.step);
  return "readable, with no digests to check against";
}

}  // namespace

int verify(const std::vector<std::string>& subjects, const IgnoredSettings& ignored,
           const CallOptions& access, bool as_json) {
  std::vector<Weights> all;
  Json report{{"equal", nullptr},
              {"differences", Json::array()},
              {"settings", Json::array()},
              {"notes", Json::array()}};
  bool ok = true;
  for (const std::string& subject : subjects) {
    const Weights& weights =
        all.emplace_back(hash_or_compare_configs(subject, subjects, ignored, access));
    const auto repacked = std::ranges::count(weights.digests, Digest());
    report["weights"].push_back({{"name", weights.name},
                                 {"version", weights.step ? Json(*weights.step) : Json()},
                                 {"tensors", weights.tensors.size()},
                                 {"repacked", repacked},
                                 {"damage", weights.damage}});
    const std::string unchecked =
        repacked == 0
            ? ""
            : cat(", of which ", repacked, " are repacked or unused, and were not checked");
    if (!as_json) {
      print(cat(weights.name, ": ", integrity_text(weights), " (", weights.tensors.size(), " ",
                weights.unit, unchecked, ")"),
            weights.damage);
    }
    ok = ok && weights.damage.empty();
  }
  if (all.size() == 2) {
    std::vector<std::string> unexpected = load_as(all[0], all[1]);
    std::ranges::move(load_as(all[1], all[0]), std::back_inserter(unexpected));
    std::vector<TensorMismatch> found;
    compare(all[0], all[1], true, found);
    compare(all[1], all[0], false, found);
    std::vector<std::string> notes = measure(all, found, access);
    if (!unexpected.empty()) notes.push_back(note_on_unexpected(unexpected));
    const auto [settings, not_compared] = compare_settings(all[0], all[1], ignored);
    const bool are_equal = found.empty() && settings.empty();
    std::vector<std::string> lines = settings;
    for (const auto& [tensor, text, positions, difference] : found) {
      lines.push_back(cat(tensor, " ", text, difference ? ": " + difference->text() : ""));
      Json& entry =
          report["differences"].emplace_back(difference ? difference->json() : Json::object());
      entry.update({{"tensor", tensor}, {"text", lines.back()}});
    }
    lines.insert(lines.end(), notes.begin(), notes.end());
    report.update({{"equal", are_equal},
                   {"settings", settings},
                   {"not_compared", not_compared},
                   {"notes", notes}});
    const bool has_a_config = !all[0].config.is_null() || !all[1].config.is_null();
    if (!as_json && has_a_config && !not_compared.empty()) print(not_compared, {});
    if (!as_json) print(are_equal ? "equal" : "not equal", lines);
    ok = ok && are_equal;
  }
  if (as_json) std::cout << dump_json(report, 2) << '\n';
  return ok ? 0 : 1;
}

}  // namespace weightsync::cli
