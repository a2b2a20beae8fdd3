#include "base/log.h"
#include "server/loading.h"
#include "server/roles.h"

namespace lockstep {
namespace {

absl::Status Run(const ServerOptions& options) {
  if (options.dry_run) return DryRun(options);
  return options.ranks.rank() == 0 ? Serve(options) : Assist(options);
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  const auto options = lockstep::flags::Parse(argc, argv);
  if (options.ok() && !options->has_value()) return 0;
  const absl::Status status = options.ok() ? lockstep::Run(**options) : options.status();
  if (status.ok()) return 0;
  lockstep::LogError("%s", status.message());
  return options.ok() ? 1 : 2;
}
