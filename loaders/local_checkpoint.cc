#include "loaders/local_checkpoint.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <deque>
#include <fstream>

#include "absl/cleanup/cleanup.h"
#include "base/status.h"
#include "loaders/checkpoint_writer.h"
#include "loaders/delta.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr char kWeights[] = "model.safetensors";
constexpr char kLock[] = ".lockstep-lock";    // It also marks the folder as ours to overwrite.
constexpr char kStamp[] = ".lockstep-stamp";  // of the version that kWeights holds
constexpr char kWork[] = ".lockstep-work";    // where kWeights is while it changes

fs::path FolderOf(const PublishedWeights& weights, int64_t version) {
  return version == 0 ? weights.base : weights.source / absl::StrFormat("weight_v%06d", version);
}

// The time tells a version from the one of that number in an earlier run. A trainer may delete
// a version once it has been pulled, and its stamp is then a prefix of what it was.
std::string StampOf(const fs::path& published) {
  std::error_code error;
  const auto time = fs::last_write_time(published, error).time_since_epoch().count();
  return absl::StrCat(published.native(), "\n", error ? "" : absl::StrCat(time, "\n"));
}

// Everything is opened before anything is changed.
struct Steps {
  std::unique_ptr<Checkpoint> start;  // null if it is what the folder holds
  std::deque<Delta> deltas;
};

absl::StatusOr<Steps> Plan(const PublishedWeights& weights, const std::string& held) {
  Steps steps;
  for (int64_t version = weights.version;; --version) {
    const fs::path published = FolderOf(weights, version);
    const std::string stamp = StampOf(published);
    if (version == weights.version ? held == stamp : held.starts_with(stamp)) return steps;
    LS_ASSIGN_OR_RETURN(std::optional<Delta> delta, Delta::Open(published, version));
    if (!delta || version == 0) {
      LS_ASSIGN_OR_RETURN(steps.start, Checkpoint::Open(published));
      return steps;
    }
    steps.deltas.push_front(*std::move(delta));
  }
}

absl::Status PullLocked(const PublishedWeights& weights, const fs::path& folder,
                        const std::function<absl::Status()>& go_on) {
  std::string held;
  if (fs::exists(folder / kWeights)) std::getline(std::ifstream(folder / kStamp), held, '\0');
  const std::string wanted = StampOf(FolderOf(weights, weights.version));
  LS_ASSIGN_OR_RETURN(const Steps steps, Plan(weights, held));
  if (steps.start == nullptr && steps.deltas.empty()) return absl::OkStatus();

  const fs::path work = folder / kWork;
  fs::remove(folder / kStamp);
  fs::remove_all(work);
  fs::create_directory(work);
  if (steps.start == nullptr) {
    fs::rename(folder / kWeights, work / kWeights);
  } else {
    fs::remove(folder / kWeights);
    const WriteOptions options{.shard_bytes = INT64_MAX,
                               .metadata = steps.start->metadata(),
                               .progress = [&](int64_t, int64_t) { return go_on(); }};
    LS_RETURN_IF_ERROR(WriteCheckpoint(*steps.start, work, options));
  }
  for (const Delta& delta : steps.deltas) LS_RETURN_IF_ERROR(delta.Apply(work / kWeights, go_on));

  // A stamp that outlived a crash of the host must not vouch for pages that did not.
  const int file = ::open((work / kWeights).c_str(), O_RDONLY | O_CLOEXEC);
  const absl::Cleanup close = [file] { ::close(file); };
  if (::fsync(file) != 0) return absl::ErrnoToStatus(errno, ShownPath(work / kWeights));
  std::ofstream(work / kStamp) << wanted;
  fs::rename(work / kWeights, folder / kWeights);
  fs::rename(work / kStamp, folder / kStamp);
  return absl::OkStatus();
}

}  // namespace

absl::Status PullCheckpoint(const PublishedWeights& weights, const fs::path& folder,
                            const std::function<absl::Status()>& go_on) try {
  if (absl::Status vacant = CheckVacant(folder); !vacant.ok() && !fs::exists(folder / kLock)) {
    return vacant;
  }
  fs::create_directories(folder);
  const int lock = ::open((folder / kLock).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  const absl::Cleanup unlock = [lock] { ::close(lock); };
  if (lock < 0 || TEMP_FAILURE_RETRY(::flock(lock, LOCK_EX)) != 0) {
    return absl::ErrnoToStatus(errno, ShownPath(folder / kLock));
  }
  return PullLocked(weights, folder, go_on);
} catch (const fs::filesystem_error& error) {
  return absl::ErrnoToStatus(error.code().value(), ShownPath(error.path1()));
}

}  // namespace lockstep
