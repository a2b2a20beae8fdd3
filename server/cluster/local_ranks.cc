#include "server/cluster/local_ranks.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <filesystem>

#include "base/status.h"

namespace lockstep {

absl::Status LocalRanks::Start(int rank, std::vector<std::string> arguments) {
  const std::string program = std::filesystem::read_symlink("/proc/self/exe");
  std::vector<char*> argv(arguments.size() + 1);
  std::ranges::transform(arguments, argv.begin(), [](std::string& each) { return each.data(); });
  const MutexLock lock(mutex_);
  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) {
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot start a rank: ", std::strerror(errno)));
  }
  if (pid == 0) {
    // A terminal's Ctrl-C reaches every process, and is for the first one to act on.
    for (const int number : {SIGINT, SIGTERM}) std::signal(number, SIG_IGN);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    closefrom(STDERR_FILENO + 1);
    if (getppid() == parent) execv(program.c_str(), argv.data());
    _exit(127);
  }
  const auto watch = [this, pid, rank] {
    // It is reaped in End, so that its number is its own until then.
    siginfo_t end{};
    while (waitid(P_PID, pid, &end, WEXITED | WNOWAIT) != 0 && errno == EINTR) continue;
    if (end.si_status == 0) return;
    const char* how = end.si_code == CLD_EXITED ? "status" : "signal";
    on_failure_(absl::UnavailableError(
        absl::StrFormat("rank %d ended with %s %d", rank, how, end.si_status)));
  };
  children_.push_back({pid, std::async(std::launch::async, watch)});
  return absl::OkStatus();
}

void LocalRanks::End(std::chrono::seconds grace) {
  const auto deadline = std::chrono::steady_clock::now() + grace;
  const MutexLock lock(mutex_);
  for (const Child& child : children_) {
    child.ended.wait_until(deadline);
    kill(child.pid, SIGKILL);
  }
  for (const Child& child : std::exchange(children_, {})) {
    child.ended.wait();
    waitpid(child.pid, nullptr, 0);
  }
}

}  // namespace lockstep
