// What a pull leaves when it is stopped or short of resources. tests/http_api has the format.

#include <sys/resource.h>
#include <zstd.h>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "base/hash.h"
#include "loaders/checkpoint.h"
#include "loaders/local_checkpoint.h"
#include "tests/loaders/scratch_folder.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// The model is one byte, which holds the number of its version.
class PullTest : public ScratchFolderTest {
 protected:
  PullTest() { Write("base/model.safetensors", Shard(std::string(1, '\0'), "")); }

  static std::string Shard(const std::string& bytes, const std::string& checksum) {
    const std::string header = absl::StrFormat(
        R"({"__metadata__": {"w": "%s"}, "w": {"dtype": "U8", "shape": [%d], "data_offsets": [0, %d]}})",
        checksum, bytes.size(), bytes.size());
    const uint64_t length = header.size();
    return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + bytes;
  }

  static std::string Published(int version) { return absl::StrFormat("weight_v%06d", version); }

  void PublishUpTo(int last) {
    for (int version = 1; version <= last; ++version) {
      const auto value = static_cast<std::byte>(version);
      const auto change = value ^ static_cast<std::byte>(version - 1);
      std::string frame(ZSTD_compressBound(1), '\0');
      frame.resize(ZSTD_compress(frame.data(), frame.size(), &change, 1, 1));
      Hasher hasher;
      hasher.Add({&value, 1});
      const auto digest = hasher.Digest();
      Write(Published(version) + "/0.safetensors",
            Shard(frame, absl::BytesToHexString(std::string(digest.begin(), digest.end()))));
      Write(Published(version) + "/model.safetensors.index.json",
            absl::StrFormat(R"({"weight_map": {"w": "0.safetensors"}, "metadata": {
                "delta_encoding": "xor", "compression_format": "zstd",
                "checksum_format": "xxh3-128", "base_version": "%06d"}})",
                            version - 1));
    }
  }

  absl::Status Pull(int version, const GoOn& go_on = absl::OkStatus) {
    return PullCheckpoint({folder_ / "base", folder_, version}, folder_ / "local", go_on);
  }

  // -1 if the folder holds no checkpoint.
  int Held() {
    const auto checkpoint = Checkpoint::Open(folder_ / "local");
    std::byte value{};
    if (!checkpoint.ok()) return -1;
    LS_CHECK((*checkpoint)->Read((*checkpoint)->tensors().at("w"), 0, {&value, 1}).ok());
    return static_cast<int>(value);
  }
};

TEST_F(PullTest, AStoppedPullKeepsAVersionThatTheNextCanStartFrom) {
  PublishUpTo(4);
  ASSERT_EQ(Pull(1), absl::OkStatus());
  for (int held = 1; held < 4; ++held) {
    fs::remove_all(folder_ / Published(held));
    for (int allowed = 0; Held() == held; ++allowed) {
      int asked = 0;
      const absl::Status status =
          Pull(4, [&] { return asked++ < allowed ? absl::OkStatus() : absl::CancelledError(); });
      ASSERT_EQ(status, Held() == 4 ? absl::OkStatus() : absl::CancelledError());
    }
    ASSERT_EQ(Held(), held + 1);
  }
}

TEST_F(PullTest, AStoppedPullOfAnOlderVersionChangesNothing) {
  PublishUpTo(2);
  ASSERT_EQ(Pull(2), absl::OkStatus());
  EXPECT_EQ(Pull(1, [] { return absl::CancelledError(); }), absl::CancelledError());
  EXPECT_EQ(Held(), 2);
}

TEST_F(PullTest, AChainMayBeLongerThanTheLimitOfOpenFiles) {
  PublishUpTo(100);
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &before), 0);
  const absl::Cleanup restore = [&] { setrlimit(RLIMIT_NOFILE, &before); };
  const rlimit low{50, before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &low), 0);
  EXPECT_EQ(Pull(100), absl::OkStatus());
  EXPECT_EQ(Held(), 100);
}

TEST_F(PullTest, AFileThatIsWrittenOverIsPulledAgain) {
  ASSERT_EQ(Pull(0), absl::OkStatus());
  const fs::path file = Write("base/model.safetensors", Shard("\x07", ""));
  fs::last_write_time(file, fs::last_write_time(file) + std::chrono::seconds(1));
  ASSERT_EQ(Pull(0), absl::OkStatus());
  EXPECT_EQ(Held(), 7);
}

TEST_F(PullTest, AReaderAndAPullExcludeEachOther) {
  PublishUpTo(1);
  ASSERT_EQ(Pull(0), absl::OkStatus());
  const fs::path local = folder_ / "local";
  int timeout = 5;
  const auto briefly = [&] { return --timeout > 0 ? absl::OkStatus() : absl::CancelledError(); };
  const auto read = [&] { return BetweenPulls(local, briefly, absl::OkStatus); };

  EXPECT_EQ(BetweenPulls(local, briefly, read), absl::OkStatus());
  EXPECT_EQ(BetweenPulls(local, briefly, [&] { return Pull(1, briefly); }), absl::CancelledError());
  EXPECT_EQ(Held(), 0);
  EXPECT_EQ(Pull(1, read), absl::CancelledError());
}

}  // namespace
}  // namespace lockstep
