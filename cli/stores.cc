#include "cli/stores.h"

#include <iostream>

#include "cli/downloads.h"

namespace weightsync::cli {
namespace {

Json state_of(const Store& store) {
  const std::vector<StoreEntry> entries = store.require_entries();
  const VersionRecord record = store.record_of(entries.back());
  const auto is_version = [](const StoreEntry& each) { return each.kind != StoreEntry::kRollback; };
  return {{"store", store.shown()},
          {"version", record.version.step},
          {"version_id", record.version.id()},
          {"versions", std::ranges::count_if(entries, is_version)},
          {"is_rolled_back", !is_version(entries.back())},
          {"anchor", cat(store.shown(), "/", kAnchorsFolder, "/", record.anchor)},
          {"anchor_version", store.record_of({record.anchor, StoreEntry::kAnchor}).version.step}};
}

void print(const Json& fields, const std::string& line, bool as_json) {
  std::cout << (as_json ? dump_json(Json::array({fields}), 2) : printable(line)) << '\n';
}

}  // namespace

// An engine's address has a port or a scheme, and so a colon.
bool names_a_store(const std::string& text) {
  const bool is_path = text.find('/') != std::string::npos || std::filesystem::is_directory(text);
  return is_storage_url(text) || is_store_folder(text) ||
         (is_path && text.find(':') == std::string::npos);
}

int show_store(const std::string& location, const CallOptions& access, bool as_json) {
  const Store store(objects_at(access_to(location, access)));
  const Json state = state_of(store);
  print(state,
        cat(store.shown(), "  step ", state["version"],
            state["is_rolled_back"] == true ? " after a rollback" : "",
            ", versions kept: ", state["versions"], ". The latest anchor, of step ",
            state["anchor_version"], ", is ", state["anchor"].get<std::string>()),
        as_json);
  return 0;
}

int roll_store_back(const std::string& location, const CallOptions& access, bool as_json) {
  const Store store(objects_at(access_to(location, access)));
  const Version version = store.roll_back();
  print({{"store", store.shown()}, {"version", version.step}, {"version_id", version.id()}},
        cat("The engines that follow ", store.shown(), " go back to step ", version.step), as_json);
  return 0;
}

void refuse_store(const Store& store) {
  throw Error(cat(store.shown(), " is a store. Name one of its anchors, such as ",
                  state_of(store)["anchor"].get<std::string>()));
}

}  // namespace weightsync::cli
