// What the commands do with a store.
#pragma once

#include "cli/commands.h"
#include "sync/store/store.h"

namespace weightsync::cli {

/// Returns whether an argument that is either an engine or a store is meant as a store.
bool names_a_store(const std::string& text);

/// These return the exit status.
int show_store(const std::string& location, const CallOptions& access, bool as_json);
int roll_store_back(const std::string& location, const CallOptions& access, bool as_json);

/// For a command that needs checkpoints. Throws an error that names the store's newest anchor.
[[noreturn]] void refuse_store(const Store& store);

}  // namespace weightsync::cli
