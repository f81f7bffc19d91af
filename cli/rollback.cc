#include <iostream>

#include "cli/commands.h"
#include "cli/progress.h"
#include "sync/engine_control.h"
#include "sync/run_folder.h"

namespace weightsync::cli {
namespace {

struct WayBack {
  std::string url;
  Control control;
  Json version;
  bool is_held = false;
  std::optional<Path> checkpoint;
};

std::optional<Path> checkpoint_of(const Json& version, const std::vector<Listed>& all) {
  for (const Listed& each : all) {
    if (each.record && each.record->exported == "model" &&
        version.at("version_id") == each.record->version_id) {
      return each.path;
    }
  }
  return std::nullopt;
}

WayBack way_back(const Address& address, const std::string& from, const Access& access) {
  WayBack way{address.url(), engine_control(address, access.token)};
  const Json previous = way.control("", nullptr, after(access.timeout)).at("previous");
  if (previous.is_null()) throw Error("it has no earlier version to go back to");
  way.version = previous;
  way.is_held = previous.at("held");
  if (!from.empty()) way.checkpoint = checkpoint_of(previous, list_checkpoints(from));
  if (way.is_held || way.checkpoint) return way;
  throw Error(cat("it no longer holds step ", previous.at("version"),
                  from.empty() ? ". Add --from with the run's checkpoints, or push one of them"
                               : cat(", and ", from, " has no checkpoint of that version")));
}

Json go_back(const WayBack& way, const Access& access) {
  try {
    if (way.is_held) {
      const Progress progress("Rolling back " + way.url);
      const Deadline deadline = after(access.timeout);
      const Json done = way.control(
          "rollback",
          {{"version_id", way.version.at("version_id")}, {"timeout", callee_timeout(deadline)}},
          deadline);
      return {{"url", way.url},
              {"version", done.at("version")},
              {"transport", nullptr},
              {"bytes_sent", 0}};
    }
  } catch (const Error&) {
    // It may have found only now that the memory was reused.
    if (!way.checkpoint) throw;
  }
  return push({.source = way.checkpoint->string(),
               .urls = {way.url},
               .force = true,
               .rolls_back = true},
              access)
      .at(0);
}

}  // namespace

int rollback(const std::vector<std::string>& urls, const std::string& from, const Access& access,
             bool as_json) {
  std::vector<WayBack> ways;
  for (const std::string& url : urls) {
    const Address address = Address::parse(url);
    try {
      if (std::ranges::count(ways, address.url(), &WayBack::url) == 0)
        ways.push_back(way_back(address, from, access));
      if (ways.back().version.at("version_id") != ways.front().version.at("version_id")) {
        throw Error(cat("it would go back to step ", ways.back().version["version"], ", and ",
                        ways.front().url, " to another version, of step ",
                        ways.front().version["version"], ". Push one checkpoint to all"));
      }
    } catch (const std::exception& error) {
      throw restated(error, cat("nothing was rolled back, because of ", address.url(), ": "));
    }
  }
  int status = 0;
  Json served = Json::array();
  for (const WayBack& way : ways) {
    try {
      served.push_back(go_back(way, access));
    } catch (const std::exception& error) {
      std::cerr << printable(cat("weightsync: cannot roll ", way.url, " back: ", error.what()))
                << '\n';
      status = 1;
    }
  }
  print_served(served, as_json);
  return status;
}

}  // namespace weightsync::cli
