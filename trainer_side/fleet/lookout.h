// Knows which engines there are, and what each serves. Thread-safe.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "trainer_side/fleet/fleet.h"

namespace weightsync::trainer_side {

using ListUrls = std::function<std::vector<std::string>()>;

/// In their one spelling, once each, and in the order given.
std::vector<std::string> distinct_urls(const std::vector<std::string>& given);
Engine engine_at(const std::string& url, const Token& token, bool makes_calls);

class Lookout {
 public:
  struct Options {
    std::vector<std::string> urls;
    ListUrls list;                  // if they can change
    std::set<std::string> ignored;  // stock engines
    Token token;
    double timeout = 60;
  };
  explicit Lookout(Options options) : options_(std::move(options)) { keep(options_.urls); }

  /// Before the first look: these have been found already, which costs a vLLM several calls.
  void know(const std::vector<Engine>& engines);

  const Token& token() const { return options_.token; }
  /// Asks for them anew, and sorts them. If that fails, they stay as they were.
  std::vector<std::string> urls();
  /// Asks each engine for its status.
  void look(const Credentials& ours);
  /// Ends the claim on those that it has seen to be ours.
  void leave(const Credentials& ours);
  /// Seconds from one look to the next.
  double interval() const { return std::clamp(options_.timeout / 20, 0.02, 1.0); }

  std::optional<News> news(const std::string& url) const;
  /// Those with no link that lack this version, and that have not been tried too lately. None,
  /// if any engine shows that the version or its trainer has been replaced.
  std::vector<std::string> behind(const Version& version);

 private:
  struct Sighting {
    Control control;
    std::optional<News> news;
    Json status;            // null unless it answered the last time
    bool is_taken = false;  // by a newer trainer, which it may forget as it restarts
    std::string tried;      // the version
    int tries = 0;
    Deadline next_try;
  };

  void keep(std::vector<std::string> urls);
  void leave(const Credentials& ours, const std::vector<std::string>& staying);

  const Options options_;
  std::timed_mutex listing_;
  std::string complaint_;
  mutable std::mutex mutex_;
  std::vector<std::string> urls_;
  std::map<std::string, Sighting> sightings_;
};

}  // namespace weightsync::trainer_side
