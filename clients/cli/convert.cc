#include "clients/cli/convert.h"

#include <unistd.h>

#include <csignal>

#include "absl/strings/str_join.h"
#include "loaders/aoa/conversion.h"

namespace lockstep::cli {
namespace {

volatile std::sig_atomic_t interrupted = 0;

// A signal ends the writing as an error does, so that the unfinished files are removed.
absl::Status Write(const aoa::Conversion& conversion, const ConvertOptions& options) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    // nohup has set SIGHUP to be ignored.
    if (std::signal(signal, [](int) { interrupted = 1; }) == SIG_IGN) std::signal(signal, SIG_IGN);
  }
  std::signal(SIGXFSZ, SIG_IGN);
  const bool terminal = isatty(STDERR_FILENO) != 0;
  int64_t shown = -1;
  const auto progress = [&](int64_t done, int64_t total) {
    constexpr int kWidth = 30;
    if (const int64_t step = 1000 * done / total; terminal && std::exchange(shown, step) != step) {
      absl::FPrintF(stderr, "\r[%-*s] %.2f/%.2f GB ", kWidth,
                    std::string(kWidth * done / total, '#'), done * 1e-9, total * 1e-9);
    }
    return interrupted != 0 ? absl::CancelledError("interrupted") : absl::OkStatus();
  };
  const absl::Status status = conversion.Write(
      options.destination, {.shard_bytes = options.shard_mb * 1'000'000L, .progress = progress});
  if (shown >= 0) absl::FPrintF(stderr, "\n");
  return WithContext(status, "nothing was written");
}

std::set<std::string> SourcesOf(const aoa::View& view) {
  std::set<std::string> names;
  for (const aoa::Piece& piece : view.pieces) names.insert(piece.source->first);
  return names;
}

template <typename Strings>
std::string JsonList(const Strings& strings) {
  const auto item = [](std::string* out, const std::string& text) { *out += JsonString(text); };
  return absl::StrCat("[", absl::StrJoin(strings, ",", item), "]");
}

}  // namespace

absl::Status Convert(const ConvertOptions& options, bool json) {
  LS_RETURN_IF_ERROR(CheckVacant(options.destination));
  LS_ASSIGN_OR_RETURN(const auto conversion,
                      aoa::Conversion::Prepare({options.source, options.config, options.reverse,
                                                options.like, options.tp_degree, options.dry_run}));
  const aoa::Plan& plan = conversion->plan();
  std::vector<std::string> idle;
  idle.reserve(plan.idle.size());
  for (const aoa::Statement* statement : plan.idle) idle.push_back(statement->arrow.Where());
  for (const std::string& warning : conversion->warnings()) {
    absl::FPrintF(stderr, "lockstep: warning: %s\n", warning);
  }
  if (!idle.empty()) {
    absl::FPrintF(stderr, "lockstep: no tensor matches %s\n", absl::StrJoin(idle, ", "));
  }
  if (!options.dry_run) LS_RETURN_IF_ERROR(Write(*conversion, options));

  int64_t bytes = 0;
  std::vector<std::string> members;
  for (const auto& [name, output] : plan.outputs) {
    const aoa::View& view = output.view;
    bytes += StoredBytes({view.dtype, view.shape}).value_or(0);
    if (json) {
      members.push_back(absl::StrFormat(R"(%s:{"dtype":"%s","shape":[%s],"from":%s})",
                                        JsonString(name), view.dtype,
                                        absl::StrJoin(view.shape, ","), JsonList(SourcesOf(view))));
    } else if (options.dry_run) {
      absl::PrintF("%s  %s  from %s\n", absl::Utf8SafeCHexEscape(name),
                   aoa::Described(view.dtype, view.shape),
                   absl::Utf8SafeCHexEscape(absl::StrJoin(SourcesOf(view), ", ")));
    }
  }
  if (json) {
    absl::PrintF("{\"bytes\":%d,\"warnings\":%s,\"unmatched\":%s,\"tensors\":{%s}}\n", bytes,
                 JsonList(conversion->warnings()), JsonList(idle), absl::StrJoin(members, ","));
  } else {
    absl::PrintF("%s %d tensors, %d bytes, to %s\n", options.dry_run ? "would write" : "wrote",
                 plan.outputs.size(), bytes, ShownPath(options.destination));
  }
  return absl::OkStatus();
}

}  // namespace lockstep::cli
