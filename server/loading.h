// From the options to this rank's model, or to what a dry run says of it.
#pragma once

#include <filesystem>
#include <memory>

#include "runtime/executor/worker.h"
#include "server/api/options.h"
#include "server/cluster/cluster.h"

namespace lockstep {

struct Source {
  std::filesystem::path folder;
  ModelFiles files;
};

// It opens no device and waits for no rank.
absl::StatusOr<Source> OpenSource(const ServerOptions& options);

struct Loaded {
  std::unique_ptr<Worker> worker;
  Arithmetic arithmetic;
};

// Joins the other ranks, opens the device and reads the weights. Every rank calls it.
absl::StatusOr<Loaded> Load(const ServerOptions& options, Source source, Cluster& cluster);

// Reports on standard output.
absl::Status DryRun(ServerOptions options);

}  // namespace lockstep
