// A regular file that is read by position. Reading leaves no mapping behind, so a file that is
// replaced or cut while it is open gives an error and never a signal.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"

namespace lockstep {

// `path` as it should stand in a message: whole, and on one line.
std::string ShownPath(const std::filesystem::path& path);

// Refuses a path with a NUL, which the system would cut there and so take for another.
absl::Status CheckPath(const std::filesystem::path& path);

// For a system call on `path` that failed with that errno. A path that can lead to no regular file,
// such as a loop of links, is an INVALID_ARGUMENT.
absl::Status FileError(int error, const std::filesystem::path& path);

// True for a broken link too, so that reading it fails and the error names it.
bool IsPresent(const std::filesystem::path& path);

// Safe to read from any thread. Every error starts with the path.
class InputFile {
 public:
  // NOT_FOUND if there is no such file. Refuses a Git LFS pointer, which stands for a file that
  // was never downloaded.
  static absl::StatusOr<std::unique_ptr<InputFile>> Open(const std::filesystem::path& path);
  static absl::StatusOr<std::unique_ptr<InputFile>> OpenSharedMemory(const std::string& name);
  ~InputFile();
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  const std::string& shown_path() const { return shown_path_; }
  int64_t size() const { return stamp_.size; }  // when it was opened

  // Fills all of `out` with the bytes from `offset` on.
  absl::Status Read(int64_t offset, std::span<std::byte> out) const;
  absl::StatusOr<std::string> ReadString(int64_t offset, int64_t bytes) const;

  // Fails if the file has been written to since Open, or if its path no longer leads to it. Writes
  // through a mapping may leave no trace.
  absl::Status CheckUnchanged() const;

 private:
  struct Stamp {
    uint64_t device = 0;
    uint64_t inode = 0;
    int64_t size = 0;
    int64_t seconds = 0;  // of the last write
    int64_t nanoseconds = 0;

    bool operator==(const Stamp&) const = default;
  };

  InputFile() = default;
  // `descriptor` may be the -1 of a failure, with errno set.
  static absl::StatusOr<std::unique_ptr<InputFile>> Adopt(int descriptor, std::string_view name);

  std::filesystem::path path_;  // empty for shared memory
  std::string shown_path_;
  int descriptor_ = -1;
  Stamp stamp_;
};

}  // namespace lockstep
