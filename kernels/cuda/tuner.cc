#include "kernels/cuda/tuner.h"

#include <algorithm>

#include "base/status.h"
#include "kernels/cuda/gemm_tiles.h"
#include "kernels/cuda/gemm_trial.h"
#include "kernels/cuda/overlap_trial.h"

namespace lockstep::cuda {
namespace {

using Rule = KernelChoices::Rule;

// A kernel must take at most this share of the default's time, so that noise changes nothing.
constexpr double kMostTime = 0.97;
// What NVIDIA advises for Hopper.
constexpr size_t kLibraryWorkspaceBytes = 32 << 20;

// A tile cannot win if most of its rows would be empty, or if it reads the weights very many times.
bool IsWorthTiming(GemmTile tile, const Gemm& gemm) {
  const int rows = MeanRows(gemm);
  if (NeedsWgmma(tile)) return rows >= 8;  // half of the fewest that it takes
  return (tile.rows == 16 || tile.rows <= 4 * rows) && (tile.rows >= 64 || rows <= 16 * tile.rows);
}

class Tuner {
 public:
  Tuner(Device& device, Stream& stream, const TuningRequest& request)
      : device_(device), stream_(stream), request_(request) {}

  absl::StatusOr<Tuned> Run() && {
    for (const Rule& rule : request_.fixed.rules) {
      if (!rule.tile || !NeedsWgmma(*rule.tile) || stream_.has_wgmma()) continue;
      return Invalid(
          "--kernel-choices: the tile %s needs compute capability 9.0 and kernels built for "
          "sm_90a; choose another for %s",
          rule.tile->Name(), stream_.gpu().Info().name);
    }
    LS_ASSIGN_OR_RETURN(const std::string verdict, ChooseOverlap());
    tuned_.log.push_back("programmatic dependent launch is " + verdict);
    chosen_.overlap = stream_.overlaps();
    for (const auto& [shape, gemms] : request_.gemms) {
      if (!request_.measure && request_.fixed.rules.empty()) break;
      LS_RETURN_IF_ERROR(WithContext(TuneShape(shape, gemms), "GEMM " + shape.Name()));
    }
    if (!library_error_.empty()) {
      tuned_.log.push_back("cuBLASLt is not used: " + library_error_);
    } else if (library_cases_ > 0) {
      tuned_.log.push_back(
          absl::StrFormat("cuBLASLt runs %d of %d cases; %d trials of it gave other bits",
                          library_wins_, library_cases_, library_refusals_));
    }
    if (unmet_choices_ > 0) {
      tuned_.log.push_back(
          absl::StrFormat("%d cases keep our kernel, since the algorithm that --kernel-choices "
                          "names is not offered or gave other bits",
                          unmet_choices_));
    }
    tuned_.log.push_back("to repeat these choices: --autotune=false --kernel-choices " +
                         chosen_.Text());
    return std::move(tuned_);
  }

 private:
  // One GEMM at one number of rows.
  struct Case {
    GemmTrial& trial;
    int rows;
    GemmTile tile;  // the default, until another is taken
    GemmChoice choice;
    int algorithm = 0;  // of `choice.library`
  };

  absl::StatusOr<std::string> ChooseOverlap() {
    stream_.SetOverlap(false);
    if (!request_.fixed.overlap.value_or(request_.measure)) return "off, as the flags ask";
    if (!KernelsCanOverlap(stream_.gpu())) {
      return "off: it needs kernels built for sm_90 or later";
    }
    const absl::StatusOr<OverlapTrial> trial = TryOverlap(device_, stream_);
    if (IsResourceExhausted(trial.status())) return "off: there is no memory for its trial";
    LS_RETURN_IF_ERROR(WithContext(trial.status(), "trying programmatic dependent launch"));
    if (!trial->same_bits) return "off: its trial gave other bits. Please report this log";
    const double share = trial->overlapped_seconds / trial->plain_seconds;
    stream_.SetOverlap(share <= 1 || request_.fixed.overlap.has_value());
    return absl::StrFormat("%s: its trial gave the same bits in %.0f%% of the time%s",
                           stream_.overlaps() ? "on" : "off", 100 * share, Caveat());
  }

  absl::Status TuneShape(const GemmShape& shape, const ModelGemms& gemms) {
    TrialMemory memory(device_, stream_);
    GemmTrial trial(stream_, memory, shape, gemms);
    if (IsResourceExhausted(memory.status())) {
      tuned_.log.push_back(shape.Name() + ": keeps its defaults, for lack of memory for a trial");
      return absl::OkStatus();
    }
    LS_RETURN_IF_ERROR(memory.status());

    int cases = 0, changed = 0;
    double best_share = 1;
    int last_tokens = 0;
    for (const int tokens : request_.TokenCounts(gemms)) {
      trial.SetTokens(device_, tokens);
      Case one{trial, trial.gemm().out.rows, DefaultTile(stream_, trial.gemm(), trial.fuses())};
      LS_ASSIGN_OR_RETURN(const double share, Choose(shape, gemms, one));
      Keep(shape, std::exchange(last_tokens, tokens) * gemms.rows_per_token + 1, one);
      ++cases;
      changed += one.choice.tile || one.choice.library;
      best_share = std::min(best_share, share);
      request_.progress();
    }
    std::string line = absl::StrFormat("%s: %d of %d row counts leave the default kernel",
                                       shape.Name(), changed, cases);
    if (best_share < 1) {
      absl::StrAppendFormat(&line, ", at best in %.0f%% of its time%s", 100 * best_share, Caveat());
    }
    tuned_.log.push_back(line);
    return device_.Synchronize();
  }

  // Returns the share of the default's time that the choice took, or 1 if it was not timed.
  absl::StatusOr<double> Choose(const GemmShape& shape, const ModelGemms& gemms, Case& one) {
    Rule fixed;
    for (const Rule& rule : request_.fixed.rules) {
      if (!rule.Covers(shape, one.rows) || !rule.Suits(shape, gemms)) continue;
      // A tile that was set earlier still serves the rows that the library cannot.
      fixed = {.tile = rule.tile ? rule.tile : fixed.tile, .algorithm = rule.algorithm};
    }
    const bool measures = request_.measure && !fixed.tile && !fixed.algorithm;
    std::vector<LibraryKernel> algorithms;
    if (fixed.algorithm || (measures && LibraryMayRun(shape, gemms))) {
      LS_ASSIGN_OR_RETURN(algorithms, AskLibrary(shape, one.rows));
    }
    if (measures) return Measure(shape, algorithms, one);

    if (fixed.tile) LS_RETURN_IF_ERROR(TakeTile(*fixed.tile, one));
    for (int i = 0; i < std::ssize(algorithms) && !one.choice.library; ++i) {
      if (fixed.algorithm != i && fixed.algorithm != KernelChoices::kAnyAlgorithm) continue;
      LS_RETURN_IF_ERROR(TakeIfEqual(algorithms, i, one));
    }
    unmet_choices_ += fixed.algorithm && !one.choice.library;
    return 1.0;
  }

  absl::StatusOr<double> Measure(const GemmShape& shape,
                                 const std::vector<LibraryKernel>& algorithms, Case& one) {
    // The default runs first and last, so that a change of the GPU's clock favours no other.
    const double before = one.trial.Seconds(one.tile);
    std::multimap<double, GemmTile> tiles;
    for (const GemmTile tile : TilesOn(stream_, shape.encoding)) {
      if (tile == one.tile || !IsWorthTiming(tile, one.trial.gemm())) continue;
      tiles.emplace(one.trial.Seconds(tile), tile);
    }
    std::multimap<double, int> library;
    for (int i = 0; i < std::ssize(algorithms); ++i) {
      library.emplace(one.trial.Seconds(algorithms[i]), i);
    }
    const double by_default = std::min(before, one.trial.Seconds(one.tile));
    LS_RETURN_IF_ERROR(device_.Fault());

    double best = by_default;
    if (!tiles.empty() && tiles.begin()->first <= kMostTime * best) {
      best = tiles.begin()->first;
      LS_RETURN_IF_ERROR(TakeTile(tiles.begin()->second, one));
    }
    for (const auto& [seconds, algorithm] : library) {
      if (seconds > kMostTime * best) break;
      LS_RETURN_IF_ERROR(TakeIfEqual(algorithms, algorithm, one));
      if (one.choice.library) return seconds / by_default;
    }
    return best / by_default;
  }

  // Other row counts take these tiles by default, so a difference leaves nothing to trust.
  static absl::Status TakeTile(GemmTile tile, Case& one) {
    one.choice.tile = tile;
    if (tile == one.tile) return absl::OkStatus();
    LS_ASSIGN_OR_RETURN(const bool same, one.trial.GivesOurBits(tile));
    if (same) return absl::OkStatus();
    return absl::InternalError(absl::StrFormat(
        "with %d rows, the tiles %s and %s give different bits. This is a fault of our kernels or "
        "of the GPU: please report this log",
        one.rows, one.tile.Name(), tile.Name()));
  }

  absl::Status TakeIfEqual(const std::vector<LibraryKernel>& algorithms, int index, Case& one) {
    LS_ASSIGN_OR_RETURN(const bool same, one.trial.GivesOurBits(algorithms[index]));
    ++(same ? library_wins_ : library_refusals_);
    if (same) {
      one.choice.library = algorithms[index];
      one.algorithm = index;
    }
    return absl::OkStatus();
  }

  // Its workspace is its own, since it may start to use it while our kernel before it still runs.
  absl::StatusOr<std::vector<LibraryKernel>> AskLibrary(const GemmShape& shape, int rows) {
    if (library_workspace_.data == nullptr) {
      const size_t bytes =
          LibraryOffer::Aligned(std::min(stream_.workspace().bytes, kLibraryWorkspaceBytes));
      absl::StatusOr<Buffer> memory = device_.Allocate(bytes);
      if (!IsResourceExhausted(memory.status())) LS_RETURN_IF_ERROR(memory.status());
      if (memory.ok()) library_workspace_ = {*std::move(memory), bytes};
    }
    LibraryOffer offer =
        stream_.gpu().AskLibrary({rows, shape.outputs, shape.inputs}, library_workspace_);
    library_error_ = offer.error;
    ++library_cases_;
    return std::move(offer.kernels);
  }

  // The case stands for the rows from `first_rows` on. Neighbours with one tile share a rule.
  void Keep(const GemmShape& shape, int first_rows, const Case& one) {
    tuned_.gemms.by_shape[shape][one.rows] = one.choice;
    std::vector<Rule>& rules = chosen_.rules;
    const std::string name = shape.Name();
    if (one.choice.tile) {
      const auto before = std::ranges::find_if(rules, [&](const Rule& rule) {
        return rule.gemm == name && rule.tile == one.choice.tile &&
               rule.last_rows + 1 == first_rows;
      });
      if (before == rules.end()) {
        rules.push_back({name, first_rows, one.rows, one.choice.tile});
      } else {
        before->last_rows = one.rows;
      }
    }
    if (one.choice.library) rules.push_back({name, one.rows, one.rows, {}, one.algorithm});
  }

  const char* Caveat() const { return stream_.gpu().Info().emulated ? " (a false clock)" : ""; }

  Device& device_;
  Stream& stream_;
  const TuningRequest& request_;
  Tuned tuned_;
  KernelChoices chosen_;
  LibraryWorkspace library_workspace_;  // allocated on first use
  std::string library_error_;
  int library_cases_ = 0;
  int library_wins_ = 0;
  int library_refusals_ = 0;
  int unmet_choices_ = 0;
};

}  // namespace

absl::StatusOr<Tuned> Tune(Device& device, Stream& stream, const TuningRequest& request) {
  return Tuner(device, stream, request).Run();
}

}  // namespace lockstep::cuda
