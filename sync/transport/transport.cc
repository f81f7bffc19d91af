#include "sync/transport/transport.h"

#include "sync/error.h"

namespace weightsync {

std::vector<Transport> transports_named(std::string_view name) {
  std::vector<Transport> all{shm_transport(), tcp_transport()};
  if (name == "auto") return all;
  std::string known = "auto";
  for (const Transport& transport : all) {
    if (transport.name == name) return {transport};
    known += cat(", ", transport.name);
  }
  throw Error(cat("there is no transport '", name, "'; the choices are ", known));
}

}  // namespace weightsync
