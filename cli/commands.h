// The commands that need no PyTorch. Each prints its result and returns the exit status, or throws.
#pragma once

#include <string>
#include <vector>

#include "sync/base/file.h"
#include "sync/base/json.h"
#include "sync/base/log.h"
#include "sync/net/token.h"
#include "sync/protocol/calls.h"
#include "trainer_side/checkpoint/retention.h"
#include "weightsync/receiver.h"

namespace weightsync::cli {

/// How to reach engines.
struct CallOptions {
  Token token;
  double timeout = 60;
};

/// Returns the path of the script that runs the commands that need PyTorch. It may not exist.
Path python_script();
/// Returns the folders in PYTHONPATH, and the package folders of this command's Python environment.
std::vector<Path> package_folders();

/// Returns whether a command's argument is an engine's address, rather than a folder or the URL
/// of a file system.
bool is_engine_address(const std::string& subject);

/// The settings of a model's config that may differ.
using IgnoredSettings = std::vector<std::string>;

struct PushArguments {
  std::string source;
  std::vector<std::string> urls;
  std::string transport = "auto";
  std::optional<bool> fan_out;
  bool force = false;
  IgnoredSettings ignored;
  std::optional<double> drain_timeout;
  std::string rollback;  // `rollback` and `before_commit` are as in PublisherOptions
  std::function<void()> before_commit;
};
/// Returns an object for each engine, as `print_served` takes them.
Json push(const PushArguments& arguments, const CallOptions& access);
void print_served(const Json& engines, bool as_json);

/// `urls` lists engines, or is one store. `from` is a run's folder, or empty.
int rollback(const std::vector<std::string>& urls, const std::string& from,
             const CallOptions& access, bool as_json);

struct StatusArguments {
  std::vector<std::string> urls;
  bool as_json = false;
  bool watches = false;
  bool needs_version = false;
};
int status(const StatusArguments& arguments, const CallOptions& access);

struct RelayArguments {
  std::vector<std::string> engines;
  ReceiverOptions receiver{.listen = "127.0.0.1:8100"};
  std::string require = "all";
  std::string transport = "auto";
  std::optional<bool> fan_out;
  IgnoredSettings ignored;
};
int relay(const RelayArguments& arguments, const CallOptions& access);

/// `subjects` is one or two folders or URLs.
int verify(const std::vector<std::string>& subjects, const IgnoredSettings& ignored,
           const CallOptions& access, bool as_json);

int doctor(const std::vector<std::string>& urls, const CallOptions& access, bool as_json);

struct CheckpointsArguments {
  std::string folder;
  bool as_json = false;
  bool verify = false;
  bool prune = false;
  bool dry_run = false;
  trainer_side::Retention retention;
  std::string copy_to;
};
int checkpoints(const CheckpointsArguments& arguments);

}  // namespace weightsync::cli
