#include "loaders/local_checkpoint.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <fstream>
#include <set>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "loaders/checkpoint_writer.h"
#include "loaders/delta.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr char kLock[] = ".lockstep-lock";    // It also marks the folder as ours to overwrite.
constexpr char kStamp[] = ".lockstep-stamp";  // of the version that kSingleFile holds
constexpr char kWork[] = ".lockstep-work";    // where kSingleFile is while it changes
constexpr int64_t kLongestStamp = 16 << 20;

fs::path FolderOf(const PublishedWeights& weights, int64_t version) {
  return version == 0 ? weights.base : weights.source / absl::StrFormat("weight_v%06d", version);
}

// Sizes and times tell a version from the one of that number in an earlier run. A trainer may
// delete a version once it has been pulled, and its stamp is then a prefix of what it was.
std::string StampOf(const fs::path& published) {
  std::set<std::string> files;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(published, ignored)) {
    const std::string name = entry.path().filename();
    if (!absl::StrContains(name, ".safetensors")) continue;
    files.insert(absl::StrCat(name, " ", entry.file_size(ignored), " ",
                              entry.last_write_time(ignored).time_since_epoch().count(), "\n"));
  }
  return absl::StrCat(published.native(), "\n", absl::StrJoin(files, ""));
}

// The latest version up to the wanted one that is held or whole. Only deltas follow it.
struct Start {
  int64_t version = 0;
  std::string stamp;
  std::unique_ptr<Checkpoint> whole;  // null if it is held
};

absl::StatusOr<Start> FindStart(const PublishedWeights& weights, const std::string& held) {
  for (int64_t version = weights.version;; --version) {
    const fs::path published = FolderOf(weights, version);
    const std::string stamp = StampOf(published);
    if (version == weights.version ? held == stamp : held.starts_with(stamp)) {
      return Start{version, held, nullptr};
    }
    LS_ASSIGN_OR_RETURN(const std::optional<WeightDelta> delta,
                        WeightDelta::Open(published, version));
    if (delta && version > 0) continue;
    LS_ASSIGN_OR_RETURN(std::unique_ptr<Checkpoint> whole, Checkpoint::Open(published));
    return Start{version, stamp, std::move(whole)};
  }
}

// Leaves the start's weights in kWork, and no checkpoint in `folder`.
absl::Status BeginChange(const Start& start, const fs::path& folder, const GoOn& go_on) {
  const fs::path work = folder / kWork;
  fs::remove(folder / kStamp);
  fs::remove_all(work);
  fs::create_directory(work);
  if (start.whole == nullptr) {
    fs::rename(folder / kSingleFile, work / kSingleFile);
    return absl::OkStatus();
  }
  fs::remove(folder / kSingleFile);
  return WriteCheckpoint(*start.whole, work,
                         {.shard_bytes = INT64_MAX,
                          .metadata = start.whole->metadata(),
                          .progress = [&](int64_t, int64_t) { return go_on(); }});
}

absl::Status EndChange(const fs::path& folder, const std::string& stamp) {
  // A stamp that outlived a crash of the host must not vouch for pages that did not.
  const fs::path work = folder / kWork;
  const int file = ::open((work / kSingleFile).c_str(), O_RDONLY | O_CLOEXEC);
  const absl::Cleanup close = [file] { ::close(file); };
  if (::fsync(file) != 0) return absl::ErrnoToStatus(errno, ShownPath(work / kSingleFile));
  if (!(std::ofstream(work / kStamp) << stamp << std::flush)) {
    return absl::ErrnoToStatus(errno, ShownPath(work / kStamp));
  }
  fs::rename(work / kSingleFile, folder / kSingleFile);
  fs::rename(work / kStamp, folder / kStamp);
  return absl::OkStatus();
}

absl::StatusOr<WeightDelta> OpenDelta(const fs::path& published, int64_t version,
                                      const Checkpoint& old) {
  LS_ASSIGN_OR_RETURN(std::optional<WeightDelta> delta, WeightDelta::Open(published, version));
  if (!delta) return absl::AbortedError(ShownPath(published) + ": changed during the pull");
  LS_RETURN_IF_ERROR(delta->CheckNames(old));
  return *std::move(delta);
}

// Empty if the folder holds no version.
absl::StatusOr<std::string> HeldStamp(const fs::path& folder) {
  if (!fs::is_regular_file(folder / kSingleFile) || !IsPresent(folder / kStamp)) return "";
  LS_ASSIGN_OR_RETURN(const auto file, InputFile::Open(folder / kStamp));
  return file->ReadString(0, std::min(file->size(), kLongestStamp));
}

absl::Status PullLocked(const PublishedWeights& weights, const fs::path& folder,
                        const GoOn& go_on) {
  LS_ASSIGN_OR_RETURN(const std::string held, HeldStamp(folder));
  LS_ASSIGN_OR_RETURN(const Start start, FindStart(weights, held));
  for (int64_t version = weights.version; version > 0 && version >= start.version; --version) {
    LS_RETURN_IF_ERROR(weights.check(FolderOf(weights, version)));
  }
  if (start.whole == nullptr && start.version == weights.version) return absl::OkStatus();
  LS_RETURN_IF_ERROR(go_on());
  LS_RETURN_IF_ERROR(BeginChange(start, folder, go_on));
  LS_ASSIGN_OR_RETURN(const auto copy, Checkpoint::Open(folder / kWork));

  // A delta that has begun is finished, since the ones before it may be gone.
  std::string reached = start.stamp;
  absl::Status stopped;
  for (int64_t version = start.version + 1; version <= weights.version; ++version) {
    const fs::path published = FolderOf(weights, version);
    std::string stamp = StampOf(published);
    const absl::StatusOr<WeightDelta> delta = OpenDelta(published, version, *copy);
    stopped = delta.ok() ? go_on() : delta.status();
    if (!stopped.ok()) break;
    LS_RETURN_IF_ERROR(delta->Apply(*copy, folder / kWork / kSingleFile));
    reached = std::move(stamp);
  }
  LS_RETURN_IF_ERROR(EndChange(folder, reached));
  return stopped;
}

// It polls, because a wait inside flock could not be called off.
absl::Status WithLock(const fs::path& folder, int kind, const GoOn& go_on,
                      const std::function<absl::Status()>& work) {
  const int access = kind == LOCK_EX ? O_RDWR | O_CREAT | O_NOFOLLOW : O_RDONLY;
  const fs::path path = folder / kLock;
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int lock = ::open(path.c_str(), access | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, 0666);
  if (lock < 0) return FileError(errno, path);
  const absl::Cleanup unlock = [lock] { ::close(lock); };
  struct stat info{};
  if (::fstat(lock, &info) != 0) return FileError(errno, path);
  if (!S_ISREG(info.st_mode)) return Invalid("%s: not a regular file", ShownPath(path));
  while (::flock(lock, kind | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) return FileError(errno, path);
    LS_RETURN_IF_ERROR(go_on());
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return work();
}

bool IsOurs(const fs::path& folder) { return IsPresent(folder / kLock); }

}  // namespace

absl::Status CheckPullFolder(const fs::path& folder) {
  // In this order, since another process may be making its first pull.
  const absl::Status vacant = CheckVacant(folder);
  return IsOurs(folder) ? absl::OkStatus() : vacant;
}

absl::Status PullCheckpoint(const PublishedWeights& weights, const fs::path& folder,
                            const GoOn& go_on) try {
  LS_RETURN_IF_ERROR(CheckPath(weights.source));
  LS_RETURN_IF_ERROR(CheckPullFolder(folder));
  fs::create_directories(folder);
  return WithLock(folder, LOCK_EX, go_on, [&] { return PullLocked(weights, folder, go_on); });
} catch (const fs::filesystem_error& error) {
  return FileError(error.code().value(), error.path1());
}

absl::Status BetweenPulls(const fs::path& folder, const GoOn& go_on,
                          const std::function<absl::Status()>& read) {
  LS_RETURN_IF_ERROR(CheckPath(folder));
  return IsOurs(folder) ? WithLock(folder, LOCK_SH, go_on, read) : read();
}

}  // namespace lockstep
