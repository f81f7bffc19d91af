// The commands that need no PyTorch. Each prints its result and returns the exit status, or throws.
#pragma once

#include <string>
#include <vector>

#include "sync/token.h"
#include "trainer_side/checkpoints/retention.h"

namespace weightsync::cli {

/// How to reach engines.
struct Access {
  Token token;
  double timeout = 60;
};

struct PushArguments {
  std::string folder;
  std::vector<std::string> urls;
  std::string transport = "auto";
  bool force = false;
};
int push(const PushArguments& arguments, const Access& access);

int status(const std::vector<std::string>& urls, bool as_json, const Access& access);

/// Of one or two folders or URLs.
int verify(const std::vector<std::string>& subjects, const Access& access);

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

/// `text` with the control characters that would act on a terminal spelt out.
std::string printable(std::string_view text);

}  // namespace weightsync::cli
