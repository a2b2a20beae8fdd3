// Whatever stands in a file's place, the call returns and names it.

#include <sys/stat.h>

#include <functional>

#include "loaders/checkpoint.h"
#include "loaders/input_file.h"
#include "loaders/local_checkpoint.h"
#include "tests/loaders/scratch_folder.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

using MakeFile = void (*)(const fs::path&);

class SpecialFileTest : public ScratchFolderTest, public testing::WithParamInterface<MakeFile> {
 protected:
  SpecialFileTest() {
    const std::string header = R"({"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}})";
    const uint64_t length = header.size();
    Write("base/model.safetensors",
          std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + "w");
  }

  fs::path Plant(const std::string& name) {
    const fs::path path = folder_ / name;
    fs::create_directories(path.parent_path());
    fs::remove(path);
    GetParam()(path);
    return path;
  }

  absl::Status Pull(int version) {
    return PullCheckpoint({folder_ / "base", folder_, version}, folder_ / "local", absl::OkStatus);
  }

  static void ExpectRefusal(const absl::Status& status, const fs::path& path) {
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << status;
    EXPECT_THAT(std::string(status.message()), IsOneLineWith(path.native()));
  }
};

INSTANTIATE_TEST_SUITE_P(
    Kinds, SpecialFileTest,
    testing::Values<MakeFile>(
        [](const fs::path& path) { LS_CHECK(mkfifo(path.c_str(), 0600) == 0); },
        [](const fs::path& path) { LS_CHECK(mknod(path.c_str(), S_IFSOCK | 0600, 0) == 0); },
        [](const fs::path& path) { fs::create_symlink("/dev/zero", path); },
        [](const fs::path& path) { fs::create_directory(path); },
        [](const fs::path& path) { fs::create_symlink(path.filename(), path); }));

TEST_P(SpecialFileTest, AsACheckpointsFileItIsRefused) {
  Write("c/model.safetensors.index.json", R"({"weight_map": {"w": "shard"}})");
  for (const char* name : {"a/model.safetensors", "b/model.safetensors.index.json", "c/shard"}) {
    const fs::path path = Plant(name);
    ExpectRefusal(Checkpoint::Open(path.parent_path()).status(), path);
  }
}

TEST_P(SpecialFileTest, AsALockItIsRefused) {
  const fs::path path = Plant("local/.lockstep-lock");
  ExpectRefusal(BetweenPulls(folder_ / "local", absl::OkStatus, absl::OkStatus), path);
  ExpectRefusal(Pull(0), path);
}

TEST_P(SpecialFileTest, AsAStampItIsRefused) {
  ASSERT_EQ(Pull(0), absl::OkStatus());
  const fs::path path = Plant("local/.lockstep-stamp");
  ExpectRefusal(Pull(0), path);
}

TEST_P(SpecialFileTest, AsADeltasFileItIsRefused) {
  Write("weight_v000001/model.safetensors.index.json",
        R"({"weight_map": {"w": "shard"}, "metadata": {"delta_encoding": "xor",
            "compression_format": "zstd", "checksum_format": "adler32", "base_version": "000000"}})");
  for (const char* name : {"weight_v000001/shard", "weight_v000001/model.safetensors.index.json"}) {
    const fs::path path = Plant(name);
    ExpectRefusal(Pull(1), path);
  }
}

using OddPathTest = ScratchFolderTest;

TEST_F(OddPathTest, AFolderThatIsALoopOfLinksIsABadRequest) {
  const fs::path loop = folder_ / "loop";
  fs::create_symlink("loop", loop);
  EXPECT_TRUE(absl::IsInvalidArgument(Checkpoint::Open(loop).status()));
  EXPECT_TRUE(
      absl::IsInvalidArgument(PullCheckpoint({loop, loop, 1}, folder_ / "local", absl::OkStatus)));
}

TEST_F(OddPathTest, APathIsNotCutAtANul) {
  const std::string path = Write("file", "").native() + std::string("\0/more", 6);
  for (const absl::Status& status :
       {InputFile::Open(path).status(), InputFile::OpenSharedMemory(path).status(),
        Checkpoint::Open(path).status(), BetweenPulls(path, absl::OkStatus, absl::OkStatus),
        PullCheckpoint({folder_, path, 0}, folder_ / "local", absl::OkStatus)}) {
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << status;
    EXPECT_THAT(std::string(status.message()),
                testing::EndsWith(R"(file\x00/more": a path cannot hold a NUL)"));
  }
}

}  // namespace
}  // namespace lockstep
