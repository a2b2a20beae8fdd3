#include <sys/stat.h>

#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_format.h"
#include "loaders/checkpoint.h"
#include "loaders/checkpoint_writer.h"
#include "loaders/json_file.h"
#include "loaders/model_folder.h"
#include "tests/loaders/scratch_folder.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;

class JsonFileTest : public ScratchFolderTest {
 protected:
  absl::StatusOr<nlohmann::json> Read(const std::string& text) {
    return ReadJsonFile(Write("config.json", text));
  }
};

TEST_F(JsonFileTest, ByteOrderMarkAndCrlfChangeNothing) {
  const auto value = Read("\xEF\xBB\xBF{\r\n\"a\": [1, -2, 0.5, null, {\"b\": \"é\"}]\r\n}\r\n");
  ASSERT_EQ(ErrorOf(value), "");
  EXPECT_EQ(value->dump(), R"({"a":[1,-2,0.5,null,{"b":"é"}]})");
}

TEST_F(JsonFileTest, SyntaxErrorsGivePathLineAndColumn) {
  const std::pair<std::string, std::string> kCases[] = {
      {"{\r\n  \"é\": 1,}", "line 2, column 10: unexpected '}'"},
      {"\xEF\xBB\xBF{,", "line 1, column 2: "},
      {"", "line 1, column 1: unexpected end of input"},
      {"{\"a\": \"\xFF\"}", "line 1, column 8: invalid string: ill-formed UTF-8"},
      {"{} {}", "line 1, column 4: "},
      {std::string("{}\0{", 4), "line 1, column 3: a NUL byte"},
      {"{\"a\": Infinity}", "line 1, column 7: NaN and Infinity are not JSON"},
      {"{\"a\": -Infinity}", "line 1, column 8: NaN and Infinity are not JSON"},
      {"{\"a\": NaN}", "line 1, column 7: NaN and Infinity are not JSON"},
      {"{\"a\": 1e999}", "line 1, column 11: number out of range"},
      {"[]", "holds a JSON array, expected an object"}};
  for (const auto& [text, error] : kCases) {
    EXPECT_THAT(ErrorOf(Read(text)), IsOneLineWith("/config.json: " + error));
  }
}

TEST_F(JsonFileTest, TheHabitsOfOtherLanguagesAreNamed) {
  const std::pair<std::string, std::string> kCases[] = {
      {"// on\n{}", "line 1, column 1: JSON has no comments"},
      {"{\"a\": 1, /* on */ \"b\": 2}", "line 1, column 10: JSON has no comments"},
      {"{\"a\": 1 # on\n}", "line 1, column 9: JSON has no comments"},
      {"{}\n// on", "line 2, column 1: JSON has no comments"},
      {"{\"a\": [1,\n]}", "line 2, column 1: unexpected ']'; JSON has no trailing commas"},
      {"{'a': 1}", "JSON has no single quotes"},
      {"{a: 1}", "expected a key in double quotes"},
      {"{\"a\": 1\n\"b\": 2}", "line 2, column 1: unexpected '\\\"'; expected ',' or '}'"},
      {"{\"a\": True}", "JSON spells it true"},
      {"{\"a\": None}", "JSON spells it null"},
      {R"({"a": "C:\models"})", R"(write a backslash as \\)"},
      {R"({"a": "\ud83d"})", "half of a surrogate pair"}};
  for (const auto& [text, error] : kCases) EXPECT_THAT(ErrorOf(Read(text)), IsOneLineWith(error));
  EXPECT_EQ(ErrorOf(Read(R"({"a": "// # /* ', ] \ud83d\ude00"})")), "");
}

TEST_F(JsonFileTest, ErrorsDoNotEchoLongInput) {
  EXPECT_THAT(
      ErrorOf(Read("{\"" + std::string(100000, 'a'))),
      testing::AllOf(IsOneLineWith("missing closing quote"), testing::SizeIs(testing::Lt(300))));
}

TEST_F(JsonFileTest, RepeatedKeysMustAgree) {
  EXPECT_EQ(ErrorOf(Read(R"({"a": {"b": [1]}, "b": 2, "a": {"b": [1]}})")), "");
  EXPECT_THAT(ErrorOf(Read(R"({"a": {"x\n": null, "x\n": 2}})")),
              IsOneLineWith(R"(key "x\n" is given twice)"));
}

TEST_F(JsonFileTest, DepthAndSizeAreLimited) {
  const auto nested = [](int depth) {
    return "{\"a\":" + std::string(depth - 1, '[') + std::string(depth - 1, ']') + "}";
  };
  EXPECT_EQ(ErrorOf(Read(nested(kMaxJsonDepth))), "");
  EXPECT_THAT(ErrorOf(Read(nested(kMaxJsonDepth + 1))), IsOneLineWith("limit of 64 levels"));

  const fs::path large = Write("large.json", "{}");
  fs::resize_file(large, kMaxJsonBytes + 1);
  EXPECT_THAT(ErrorOf(ReadJsonFile(large)), IsOneLineWith("100000001 bytes, over the limit"));
}

TEST_F(JsonFileTest, OnlyRegularFilesAreRead) {
  const auto missing = ReadJsonFile(folder_ / "two\nlines");
  EXPECT_TRUE(absl::IsNotFound(missing.status()));
  EXPECT_THAT(ErrorOf(missing), IsOneLineWith("two\\nlines: No such file"));
  ASSERT_EQ(mkfifo((folder_ / "pipe").c_str(), 0600), 0);
  EXPECT_THAT(ErrorOf(ReadJsonFile(folder_ / "pipe")), IsOneLineWith("not a regular file"));
}

using ModelFolderTest = ScratchFolderTest;

TEST_F(ModelFolderTest, AFolderIsItself) {
  EXPECT_EQ(FindModelFolder(folder_, folder_ / "hub").value_or(""), folder_);
}

TEST_F(ModelFolderTest, AHubNameIsTheSnapshotOfMain) {
  Write("models--org--name-1.5/refs/main", "bbb\n");
  Write("models--org--name-1.5/snapshots/aaa/config.json", "{}");
  const fs::path config = Write("models--org--name-1.5/snapshots/bbb/config.json", "{}");
  EXPECT_EQ(FindModelFolder("org/name-1.5", folder_).value_or(""), config.parent_path());
}

TEST_F(ModelFolderTest, AModelThatIsNotCachedGetsTheDownloadCommand) {
  for (const char* ref : {"", "..", "absent"}) {
    Write("models--org--name/refs/main", ref);
    Write("models--org--name/snapshots/other/config.json", "{}");
    EXPECT_THAT(ErrorOf(FindModelFolder("org/name", folder_)),
                IsOneLineWith("`hf download org/name`"));
  }
  EXPECT_THAT(ErrorOf(FindModelFolder("org/other", folder_)),
              IsOneLineWith("`hf download org/other`"));
}

TEST_F(ModelFolderTest, APathIsNotTakenForAHubName) {
  EXPECT_THAT(ErrorOf(FindModelFolder("./absent", folder_)), IsOneLineWith("nor a hub name"));
  EXPECT_THAT(ErrorOf(FindModelFolder(Write("file", ""), folder_)), IsOneLineWith("is a file"));
}

std::string Entry(const char* name, const char* dtype, const char* shape, int begin, int end) {
  return absl::StrFormat(R"("%s":{"dtype":"%s","shape":%s,"data_offsets":[%d,%d]})", name, dtype,
                         shape, begin, end);
}

std::string Length(uint64_t bytes) { return {reinterpret_cast<const char*>(&bytes), 8}; }

std::string Safetensors(const std::string& entries, const std::string& data) {
  const std::string header = "{" + entries + "}  ";
  return Length(header.size()) + header + data;
}

std::string OneTensor(const char* name, const std::string& four_bytes) {
  return Safetensors(Entry(name, "F32", "[]", 0, 4), four_bytes);
}

std::string BytesOf(const Checkpoint& checkpoint, const char* name, int offset, int count) {
  std::string bytes(count, '?');
  const absl::Status status = checkpoint.Read(checkpoint.tensors().at(name), offset,
                                              std::as_writable_bytes(std::span(bytes)));
  return status.ok() ? bytes : std::string(status.message());
}

class CheckpointTest : public ScratchFolderTest {
 protected:
  void WriteIndex(const std::string& weight_map) {
    Write("model.safetensors.index.json", R"({"weight_map": {)" + weight_map + "}}");
  }
  std::string OpenError() { return ErrorOf(Checkpoint::Open(folder_)); }
};

TEST_F(CheckpointTest, ReadsTensorsInAnyOrderAndInParts) {
  Write("model.safetensors",
        Safetensors(R"("__metadata__":{"format":"pt"},)" + Entry("a", "BF16", "[2,2]", 3, 11) +
                        "," + Entry("packed", "F4", "[6]", 0, 3) + "," +
                        Entry("empty", "I64", "[0,5]", 3, 3),
                    "xyz01234567"));
  const auto checkpoint = Checkpoint::Open(folder_);
  ASSERT_EQ(ErrorOf(checkpoint), "");
  EXPECT_EQ((*checkpoint)->tensors().size(), 3);
  const StoredTensor& a = (*checkpoint)->tensors().at("a");
  EXPECT_EQ(a.dtype, "BF16");
  EXPECT_THAT(a.shape, ElementsAre(2, 2));
  EXPECT_EQ(a.bytes, 8);
  EXPECT_EQ(BytesOf(**checkpoint, "a", 2, 6), "234567");
  EXPECT_EQ(BytesOf(**checkpoint, "packed", 0, 3), "xyz");
}

TEST_F(CheckpointTest, ReadsShardsThroughLinksAsInAHubCache) {
  Write("blobs/1", OneTensor("b", "bbbb"));
  Write("snapshot/two.safetensors", OneTensor("a", "aaaa"));
  fs::create_symlink("../blobs/1", folder_ / "snapshot/one.safetensors");
  Write("snapshot/model.safetensors.index.json",
        R"({"weight_map": {"a": "two.safetensors", "b": "one.safetensors"}})");
  const auto checkpoint = Checkpoint::Open(folder_ / "snapshot");
  ASSERT_EQ(ErrorOf(checkpoint), "");
  EXPECT_EQ(BytesOf(**checkpoint, "a", 0, 4), "aaaa");
  EXPECT_EQ(BytesOf(**checkpoint, "b", 0, 4), "bbbb");
}

TEST_F(CheckpointTest, ABrokenFileIsRefusedWithItsCause) {
  const std::string a = Entry("a", "U8", "[2]", 0, 2) + ",";
  const std::pair<std::string, std::string> kCases[] = {
      {Length(100'000'001), "not a safetensors file: its header length, 100000001, is over"},
      {Length(~uint64_t{0}), "not a safetensors file: its header length"},
      {Length(2) + "[]", "not a safetensors file: it has no JSON header"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "a Git LFS pointer"},
      {Safetensors(a, "12"), "header: line 1, column"},
      {Safetensors(a + Entry("a", "I8", "[2]", 0, 2), "12"), R"(header: key "a" is given twice)"},
      {Safetensors(R"("__metadata__":{"a":1})", ""), "__metadata__ must map strings"},
      {Safetensors(R"("a\n":7)", ""), R"(tensor "a\n": dtype must be a string)"},
      {Safetensors(Entry("a", "F7", "[]", 0, 1), "1"), R"(tensor "a": unknown dtype "F7")"},
      {Safetensors(Entry("a", "U8", "[-1]", 0, 1), "1"), R"(tensor "a": shape must be a list)"},
      {Safetensors(Entry("a", "U8", "[1]", 1, 0), "1"), R"(tensor "a": data_offsets must be)"},
      {Safetensors(Entry("a", "F4", "[3]", 0, 1), "1"),
       R"(tensor "a": F4 of shape [3] is not a whole number of bytes)"},
      {Safetensors(Entry("a", "F16", "[3]", 0, 2), "12"),
       R"(tensor "a": F16 of shape [3] takes 6 bytes, but its data_offsets span 2)"},
      {Safetensors(Entry("a", "U8", "[4294967296,4294967296]", 0, 0), ""),
       R"(tensor "a": U8 of shape [4294967296, 4294967296] is too large)"},
      {Safetensors(a + Entry("b", "U8", "[2]", 1, 3), "123"), R"(tensors "a" and "b" overlap)"},
      {Safetensors(a + Entry("b", "U8", "[1]", 4, 5), "12345"), R"(2 bytes before tensor "b")"},
      {Safetensors(a + Entry("b", "U8", "[1]", 2, 3), "12345"), "2 bytes at the end"}};
  for (const auto& [bytes, error] : kCases) {
    Write("model.safetensors", bytes);
    EXPECT_THAT(OpenError(), IsOneLineWith("/model.safetensors: " + error));
  }
}

TEST_F(CheckpointTest, TruncationAtAnyLengthIsFoundAndNamesTheFirstTensorCut) {
  const std::string whole =
      Safetensors(Entry("z", "U8", "[2]", 0, 2) + "," + Entry("y", "U8", "[2]", 2, 4) + "," +
                      Entry("x", "U8", "[2]", 4, 6),
                  "123456");
  for (size_t size = 0; size < whole.size(); ++size) {
    Write("model.safetensors", whole.substr(0, size));
    EXPECT_THAT(OpenError(), IsOneLineWith("/model.safetensors: truncated"));
  }
  Write("model.safetensors", whole.substr(0, whole.size() - 3));
  EXPECT_THAT(OpenError(),
              IsOneLineWith(absl::StrFormat(R"(%d bytes of %d, and the first tensor cut is "y")",
                                            whole.size() - 3, whole.size())));
}

TEST_F(CheckpointTest, AFileCutAfterOpeningGivesAnError) {
  const fs::path path = Write("model.safetensors", OneTensor("a", "aaaa"));
  const auto checkpoint = Checkpoint::Open(folder_);
  ASSERT_EQ(ErrorOf(checkpoint), "");
  fs::resize_file(path, fs::file_size(path) - 1);
  EXPECT_THAT(BytesOf(**checkpoint, "a", 0, 4), IsOneLineWith("model.safetensors: no data at"));
}

TEST_F(CheckpointTest, AFolderWithTheFilesOfTwoSavesIsRefused) {
  const std::string shard = "model-00001-of-00001.safetensors";
  const auto two_saves = [](const std::string& one, const std::string& other) {
    return IsOneLineWith(absl::StrFormat(R"("%s" and "%s" are from different saves)", one, other));
  };
  Write(kSingleFile, OneTensor("a", "old "));
  Write(shard, OneTensor("a", "new "));
  EXPECT_THAT(OpenError(), two_saves(kSingleFile, shard));
  WriteIndex(R"("a": ")" + shard + "\"");
  EXPECT_THAT(OpenError(), two_saves(kSingleFile, kIndexFile));
  fs::remove(folder_ / kSingleFile);
  EXPECT_EQ(OpenError(), "");
  Write("model-00001-of-00002.safetensors", OneTensor("a", "next"));
  EXPECT_THAT(OpenError(), two_saves(kIndexFile, "model-00001-of-00002.safetensors"));
}

TEST_F(CheckpointTest, FilesThatAreNoSecondSaveAreLeftAlone) {
  Write("adapter_model.safetensors", "");
  Write(kSingleFile, OneTensor("a", "aaaa"));
  EXPECT_EQ(OpenError(), "");
  WriteIndex(R"("a": "model.safetensors")");
  EXPECT_EQ(OpenError(), "");
  fs::rename(folder_ / kSingleFile, folder_ / "model-00001-of-00002.safetensors");
  Write("model-00002-of-00002.safetensors", OneTensor("left out of the index", "bbbb"));
  WriteIndex(R"("a": "model-00001-of-00002.safetensors")");
  EXPECT_EQ(OpenError(), "");
}

TEST_F(CheckpointTest, AFileThatChangesAfterOpeningIsNoticedAndIsNotCopied) {
  const fs::file_time_type saved = fs::file_time_type::clock::now() - std::chrono::hours(1);
  const auto replace = [&](const fs::path& file) {
    fs::copy_file(file, folder_ / "next");
    fs::last_write_time(folder_ / "next", saved);
    fs::rename(folder_ / "next", file);
  };
  const std::function<void(const fs::path&)> kChanges[] = {
      [](const fs::path& file) { std::fstream(file).seekp(-1, std::ios::end) << '!'; },
      [](const fs::path& file) { std::ofstream(file, std::ios::app) << ' '; },
      [](const fs::path& file) { fs::remove(file); }, replace};
  for (const char* name : {"a", "b", kIndexFile}) {
    for (const auto& change : kChanges) {
      Write("a", OneTensor("a", "aaaa"));
      Write("b", OneTensor("b", "bbbb"));
      WriteIndex(R"("a": "a", "b": "b")");
      fs::last_write_time(folder_ / name, saved);
      const auto checkpoint = Checkpoint::Open(folder_).value();
      fs::permissions(folder_ / name, fs::perms::owner_all);
      EXPECT_EQ(checkpoint->Finish(), absl::OkStatus());

      change(folder_ / name);
      const absl::Status status = WriteCheckpoint(
          *checkpoint, folder_ / "copy", {.progress = [](auto...) { return absl::OkStatus(); }});
      EXPECT_THAT(std::string(status.message()),
                  testing::StartsWith((folder_ / name).native() + ": "));
      EXPECT_THAT(status.message(), testing::HasSubstr("while it was read"));
      EXPECT_FALSE(fs::exists(folder_ / "copy"));
    }
  }
}

TEST_F(CheckpointTest, AnIndexThatDisagreesWithItsShardsIsRefused) {
  Write("a", OneTensor("a", "aaaa"));
  Write("b", OneTensor("b", "bbbb"));
  Write("copy", OneTensor("a", "AAAA"));
  const std::pair<std::string, std::string> kCases[] = {
      {"", "weight_map must map"},
      {R"("a": 1)", R"(the shard of tensor "a" must be a file name)"},
      {R"("a": "a", "b": "gone")", R"(shard "gone" is missing)"},
      {R"("a": "a", "c": "a")", R"(/a: has no tensor "c")"},
      {R"("a": "b", "b": "a")", R"(/b: has no tensor "a")"},
      {R"("a": "a", "c": "copy")", R"(tensor "a" is in both )"},
      {R"("a": "../)" + folder_.filename().string() + "/a\"", "is not a file inside the folder"},
      {R"("a": ")" + (folder_ / "a").string() + "\"", "is not a file inside the folder"},
      {R"("a": "a\u0000b")", "is not a file inside the folder"}};
  for (const auto& [weight_map, error] : kCases) {
    WriteIndex(weight_map);
    EXPECT_THAT(OpenError(), IsOneLineWith(error));
  }
}

TEST_F(CheckpointTest, AFolderWithoutWeightsSaysWhatItHasInstead) {
  Write("training_args.bin", "");
  EXPECT_THAT(OpenError(), testing::EndsWith("or model.safetensors.index.json"));
  Write("pytorch_model.bin", "");
  EXPECT_THAT(OpenError(), IsOneLineWith("save_pretrained"));
  Write("model-00001-of-00002.safetensors", "");
  EXPECT_THAT(OpenError(), IsOneLineWith("shards need their index"));
}

}  // namespace
}  // namespace lockstep
