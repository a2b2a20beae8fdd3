#include "loaders/input_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <string_view>
#include <system_error>

#include "absl/strings/str_replace.h"
#include "base/status.h"

namespace lockstep {
namespace {

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
constexpr int kFlags = O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY;
constexpr std::string_view kLfsPointerStart = "version https://git-lfs";

}  // namespace

std::string ShownPath(const std::filesystem::path& path) {
  return absl::StrReplaceAll(
      path.string(),
      {{"\n", "\\n"}, {"\r", "\\r"}, {"\x1b", "\\x1b"}, {absl::string_view("\0", 1), "\\x00"}});
}

absl::Status CheckPath(const std::filesystem::path& path) {
  if (path.native().find('\0') == std::string::npos) return absl::OkStatus();
  return Invalid("%s: a path cannot hold a NUL", Quoted(path.native()));
}

absl::Status FileError(int error, const std::filesystem::path& path) {
  // The first is what opening a socket gives.
  if (error == ENXIO || error == EISDIR) return Invalid("%s: not a regular file", ShownPath(path));
  const bool leads_nowhere = error == ELOOP || error == ENOTDIR;
  return {leads_nowhere ? absl::StatusCode::kInvalidArgument : absl::ErrnoToStatusCode(error),
          absl::StrCat(ShownPath(path), ": ", std::generic_category().message(error))};
}

bool IsPresent(const std::filesystem::path& path) {
  std::error_code error;
  return exists(symlink_status(path, error));
}

absl::StatusOr<std::unique_ptr<InputFile>> InputFile::Adopt(int descriptor, std::string_view name) {
  struct stat info{};
  const int error = descriptor < 0 || ::fstat(descriptor, &info) != 0 ? errno : 0;
  std::unique_ptr<InputFile> file(new InputFile);
  file->descriptor_ = descriptor;
  file->shown_path_ = ShownPath(name);
  file->stamp_ = {info.st_dev, info.st_ino, info.st_size, info.st_mtim.tv_sec,
                  info.st_mtim.tv_nsec};
  if (error != 0) return FileError(error, name);
  if (!S_ISREG(info.st_mode)) return Invalid("%s: not a regular file", file->shown_path_);
  return file;
}

absl::StatusOr<std::unique_ptr<InputFile>> InputFile::OpenSharedMemory(const std::string& name) {
  LS_RETURN_IF_ERROR(CheckPath(name));
  return Adopt(::shm_open(name.c_str(), kFlags, 0), name);
}

absl::StatusOr<std::unique_ptr<InputFile>> InputFile::Open(const std::filesystem::path& path) {
  LS_RETURN_IF_ERROR(CheckPath(path));
  LS_ASSIGN_OR_RETURN(auto file, Adopt(::open(path.c_str(), kFlags), path.native()));
  file->path_ = path;
  LS_ASSIGN_OR_RETURN(
      const std::string start,
      file->ReadString(0, std::min<int64_t>(file->size(), kLfsPointerStart.size())));
  if (start == kLfsPointerStart) {
    return Invalid("%s: a Git LFS pointer, not the file itself; run `git lfs pull` in its folder",
                   file->shown_path_);
  }
  return file;
}

InputFile::~InputFile() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

absl::Status InputFile::Read(int64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t got = ::pread(descriptor_, out.data(), out.size(), offset);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) return FileError(errno, shown_path_);
    if (got == 0) {
      return absl::DataLossError(
          absl::StrFormat("%s: no data at byte %d, though the file had %d bytes when it was opened",
                          shown_path_, offset, size()));
    }
    offset += got;
    out = out.subspan(got);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> InputFile::ReadString(int64_t offset, int64_t bytes) const {
  std::string text(bytes, '\0');
  LS_RETURN_IF_ERROR(Read(offset, std::as_writable_bytes(std::span(text))));
  return text;
}

absl::Status InputFile::CheckUnchanged() const {
  // Opening it again makes a network file system ask its server, which stat does not.
  const auto now = Adopt(::open(path_.c_str(), kFlags), path_.native());
  if (now.ok() && (*now)->stamp_ == stamp_) return absl::OkStatus();
  if (!now.ok() && !absl::IsNotFound(now.status())) return now.status();
  return absl::FailedPreconditionError(
      absl::StrCat(shown_path_, ": ", now.ok() ? "changed" : "was removed",
                   " while it was read; try again when its writer has finished"));
}

}  // namespace lockstep
