// The `weightsync` command. It parses the arguments, and runs a C++ command or hands over to
// Python.
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <filesystem>
#include <iostream>

#include "cli/commands.h"
#include "sync/base/error.h"
#include "sync/checkpoint/listing.h"
#include "sync/store/objects.h"
#include "sync/transport/rdma/library.h"

namespace weightsync::cli {

namespace {

constexpr int kFailed = 1;
constexpr int kMisused = 2;

constexpr std::array<std::pair<const char*, const char*>, 4> kPythonCommands{
    {{"serve", "Serve a transformers model behind OpenAI-style routes, and take new weights"},
     {"convert", "Make a Hugging Face folder from another kind of checkpoint, or merge an adapter"},
     {"demo", "Train a LoRA on two ranks, and publish each step to a running engine"},
     {"bench", "Measure weightsync against the loop that it replaces"}}};

void add_examples(CLI::App& app) {
  const std::map<std::string, std::vector<const char*>> examples{
      {"push", {"ckpt/step-100 127.0.0.1:8001", "engine-a:8001 engine-b:8001"}},
      {"status", {"127.0.0.1:8001", "engine-a:8001 engine-b:8001 --watch"}},
      {"verify", {"ckpt/step-100", "ckpt/step-100 127.0.0.1:8001"}},
      {"rollback", {"127.0.0.1:8001", "engine-a:8001 engine-b:8001 --from ckpt"}},
      {"relay", {"127.0.0.1:8001 127.0.0.1:8002 --listen 127.0.0.1:8100"}},
      {"checkpoints", {"ckpt --verify", "ckpt --prune --keep-last 3 --dry-run"}},
      {"doctor", {"--json", "engine-a:8001"}}};
  for (const auto& [name, lines] : examples) {
    std::string footer = "Examples:";
    for (const char* line : lines) footer += cat("\n  weightsync ", name, " ", line);
    app.get_subcommand(name)->footer(footer);
  }
  app.footer(
      "Examples:\n  weightsync demo\n  weightsync doctor 127.0.0.1:8001\n  weightsync push "
      "--help\n\n"
      "A command exits with 0 if all is well, 1 if it has failed or found a fault, and 2 on "
      "misuse.");
}

[[noreturn]] void run_in_python(char** argv) {
  std::string script = python_script().string();
  argv[0] = script.data();
  execv(script.c_str(), argv);
  throw system_failure("'", argv[1], "' needs the Python package (pip install), and cannot run ",
                       script);
}

CLI::App* add_checkpoints(CLI::App& app, CheckpointsArguments& arguments) {
  CLI::App* command = app.add_subcommand("checkpoints", "List, prune or copy a run's checkpoints");
  command->add_option("FOLDER", arguments.folder, "The run's folder, or the URL of its uploads")
      ->required();
  command->add_flag("--json", arguments.as_json,
                    "Print a JSON list, from the oldest to the newest");
  command->add_flag("--verify", arguments.verify, "Hash each anew. Exits with 1 if one is damaged");
  CLI::Option* prune =
      command->add_flag("--prune", arguments.prune, "Delete all that no --keep keeps");
  command->add_flag("--dry-run", arguments.dry_run, "Only say what would be deleted")->needs(prune);
  const auto add_count = [&](const char* name, int64_t& count, const char* text) {
    return command->add_option(name, count, text)->check(CLI::PositiveNumber)->needs(prune);
  };
  add_count("--keep-last", arguments.retention.last, "So many of the newest");
  add_count("--keep-every", arguments.retention.every, "Those whose step is a multiple of this");
  CLI::Option* metric =
      command->add_option("--metric", arguments.retention.metric, "For --keep-best");
  add_count("--keep-best", arguments.retention.best, "So many with the lowest metric")
      ->needs(metric);
  command->add_flag("--higher-is-better", arguments.retention.higher_is_better, "Of the metric")
      ->needs(metric);
  command
      ->add_option("--copy-to", arguments.copy_to,
                   "Copy the newest, and the newest that resumes, into this folder")
      ->excludes(prune);
  return command;
}

void add_fan_out(CLI::App& command, std::optional<bool>& fan_out) {
  command.add_flag(
      "--fan-out,!--no-fan-out", fan_out,
      "Whether the engines pass a version on to each other. By default, where it pays");
}

CLI::App* add_relay(CLI::App& app, RelayArguments& arguments) {
  CLI::App* command =
      app.add_subcommand("relay", "Take each version once, and share it with this host's engines");
  ReceiverOptions& receiver = arguments.receiver;
  command->add_option("URL", arguments.engines, "Engines")->required();
  command->add_option("--listen", receiver.listen, "The relay's address")->capture_default_str();
  command->add_option("--data-port", receiver.data_port, "For weights; 0 picks one")
      ->check(CLI::Range(0, 65535));
  command->add_flag("--insecure", receiver.insecure, "With no token, admit any user and any host");
  command->add_option("--certificate", receiver.certificate,
                      "A PEM file, to encrypt calls and weights");
  command->add_option("--private-key", receiver.private_key,
                      "Its key, if that is not in that file");
  command
      ->add_option("--require", arguments.require,
                   "How many engines must take a version, or what share")
      ->capture_default_str();
  command->add_option("--transport", arguments.transport, "To the engines: auto, shm, tcp or rdma")
      ->capture_default_str();
  add_fan_out(*command, arguments.fan_out);
  command->add_option("--follow", receiver.follow,
                      "Serve the newest version of this store, or checkpoint of this run's folder");
  return command;
}

int run(int argc, char** argv) {
  CLI::App app("Moves a model's weights from a running trainer into running engines.",
               "weightsync");
  app.set_version_flag("--version", WEIGHTSYNC_VERSION);
  app.require_subcommand(0, 1);
  for (const auto& [name, summary] : kPythonCommands) {
    if (argc > 1 && std::string_view(argv[1]) == name) run_in_python(argv);
    app.add_subcommand(name, summary);
  }
  std::string token;
  const auto add_access = [&](CLI::App* command, double& timeout) {
    command->add_option("--token", token, "The engines' token, if not WEIGHTSYNC_TOKEN");
    command->add_option("--timeout", timeout, "Seconds to wait for an engine")
        ->check(CLI::Range(0.001, 1e6))
        ->capture_default_str();
  };

  bool as_json = false;
  const auto add_json = [&](CLI::App* command) {
    command->add_flag("--json", as_json, "Print JSON");
  };

  IgnoredSettings ignored;
  const auto add_ignore_config = [&](CLI::App* command) {
    command
        ->add_option("--ignore-config", ignored,
                     "Settings of the model's config that may differ, with commas between")
        ->type_name("SETTINGS")
        ->allow_extra_args(false)
        ->delimiter(',');
  };

  PushArguments push_arguments;
  double push_timeout = 60;
  CLI::App* push_command =
      app.add_subcommand("push", "Make a checkpoint, or a peer's weights, the served version");
  push_command
      ->add_option("SOURCE", push_arguments.source,
                   "A Hugging Face safetensors folder or its URL, or an engine")
      ->required();
  push_command->add_option("URL", push_arguments.urls, "Engines")->required();
  push_command->add_option("--transport", push_arguments.transport, "auto, shm, tcp or rdma")
      ->capture_default_str();
  add_fan_out(*push_command, push_arguments.fan_out);
  push_command->add_flag("--force", push_arguments.force,
                         "Push even while a live trainer holds the engine");
  CLI::Option* adapter = push_command->add_option(
      "--adapter", "A PEFT adapter to merge into the folder's model on the way. It needs PEFT");
  add_ignore_config(push_command);
  add_access(push_command, push_timeout);
  push_command
      ->add_option("--drain-timeout", push_arguments.drain_timeout,
                   "Seconds to wait for an engine's requests to finish (default 1800)")
      ->check(CLI::Range(0.001, 1e6));
  add_json(push_command);

  std::vector<std::string> subjects;
  StatusArguments status_arguments;
  double status_timeout = 5;
  CLI::App* status_command = app.add_subcommand("status", "Show what engines serve");
  status_command->add_option("URL", status_arguments.urls, "Engines, or one store")->required();
  status_command->add_flag("--json", status_arguments.as_json,
                           "Print a JSON list, with an object for each engine");
  status_command->add_flag("--has-version", status_arguments.needs_version,
                           "Also fail if one has none yet");
  status_command->add_flag("--watch", status_arguments.watches, "Show a table, anew each second");
  add_access(status_command, status_timeout);

  double verify_timeout = 60;
  CLI::App* verify_command = app.add_subcommand(
      "verify", "Hash weights anew. Exits with 0 if they are intact and, given two, equal");
  verify_command->add_option("WEIGHTS", subjects, "One or two folders or URLs")
      ->required()
      ->expected(1, 2);
  add_ignore_config(verify_command);
  add_access(verify_command, verify_timeout);
  add_json(verify_command);

  std::string from;
  double rollback_timeout = 60;
  CLI::App* rollback_command = app.add_subcommand("rollback", "Go back to the previous version");
  rollback_command->add_option("URL", subjects, "Engines, or the store that they follow")
      ->required();
  rollback_command->add_option("--from", from,
                               "The run's checkpoints, for engines that no longer hold it");
  add_access(rollback_command, rollback_timeout);
  add_json(rollback_command);

  double doctor_timeout = 5;
  CLI::App* doctor_command = app.add_subcommand(
      "doctor", "Say what works on this machine and to engines, and how to fix the rest");
  doctor_command->add_option("URL", subjects, "Engines");
  add_access(doctor_command, doctor_timeout);
  add_json(doctor_command);

  RelayArguments relay_arguments;
  double relay_timeout = 600;
  CLI::App* relay_command = add_relay(app, relay_arguments);
  add_ignore_config(relay_command);
  add_access(relay_command, relay_timeout);

  CheckpointsArguments checkpoints_arguments;
  const CLI::App* checkpoints_command = add_checkpoints(app, checkpoints_arguments);
  add_examples(app);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ExtrasError&) {
    // CLI11 would print all unexpected arguments, and one of them may be a misplaced secret token.
    const std::vector<std::string> extras = app.remaining(true);
    const std::string first = extras.empty() ? "" : extras.front();
    std::cerr << "weightsync: '" << printable(first.substr(0, first.find('=')))
              << "' was not expected there. Run with --help for more information.\n";
    return kMisused;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kMisused;
  }
  const auto access = [&](double timeout) {
    // CLI::Range lets NaN pass.
    require_seconds("--timeout", timeout);
    require_seconds("--drain-timeout", push_arguments.drain_timeout.value_or(timeout));
    return CallOptions{Token::from(token), timeout};
  };
  if (*adapter) run_in_python(argv);
  push_arguments.ignored = relay_arguments.ignored = ignored;
  const auto is_folder = [](const std::string& text) {
    return !is_engine_address(text) && !is_storage_url(text);
  };
  if (*push_command && is_folder(push_arguments.source))
    push_arguments.source = resolve_latest(push_arguments.source);
  for (std::string& subject : subjects) {
    if (*verify_command && is_folder(subject)) subject = resolve_latest(subject);
  }
  if (*checkpoints_command) return checkpoints(checkpoints_arguments);
  if (*push_command) {
    print_served(push(push_arguments, access(push_timeout)), as_json);
    return 0;
  }
  if (*doctor_command) return doctor(subjects, access(doctor_timeout), as_json);
  if (*status_command) return status(status_arguments, access(status_timeout));
  if (*rollback_command) return rollback(subjects, from, access(rollback_timeout), as_json);
  relay_arguments.receiver.token = token;
  if (*relay_command) return relay(relay_arguments, access(relay_timeout));
  if (*verify_command) return verify(subjects, ignored, access(verify_timeout), as_json);
  std::cerr << app.help();
  return kMisused;
}

}  // namespace
}  // namespace weightsync::cli

int main(int argc, char** argv) {
  try {
    std::signal(SIGPIPE, SIG_IGN);
    weightsync::nixl::set_package_folders(weightsync::cli::package_folders());
    return weightsync::cli::run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "weightsync: " << weightsync::printable(error.what()) << '\n';
    return weightsync::cli::kFailed;
  }
}
