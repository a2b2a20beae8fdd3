#include "loaders/pickle.h"

#include <algorithm>
#include <system_error>

#include "base/status.h"
#include "loaders/checkpoint.h"
#include "loaders/input_file.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr char kFromTransformers[] =
    "with transformers: AutoModelForCausalLM.from_pretrained(FOLDER, "
    "dtype=\"auto\").save_pretrained(FOLDER)";
constexpr char kFromTrainer[] =
    "from the trainer, as whole tensors: safetensors.torch.save_file(state_dict, "
    "\"model.safetensors\"), or save_pretrained(FOLDER, safe_serialization=True) in PaddleFormers; "
    "--aoa-config then maps the names";

// Null if the name is not that of pickled weights.
const char* WayOut(const fs::path& name) {
  const std::string extension = name.extension();
  // A Trainer leaves training_args.bin beside weights of any format.
  if (extension == ".bin") return name == "training_args.bin" ? nullptr : kFromTransformers;
  // Megatron keeps that file above the folders that hold the pickles.
  if (name == "latest_checkpointed_iteration.txt") return kFromTrainer;
  for (const char* known : {".distcp", ".pdparams", ".pt", ".pth", ".ckpt", ".pkl", ".pickle"}) {
    if (extension == known) return kFromTrainer;
  }
  return nullptr;
}

// Nine bytes, or none.
std::string StartOf(const fs::path& path) {
  const auto file = InputFile::Open(path);
  return file.ok() ? (*file)->ReadString(0, 9).value_or("") : "";
}

bool StartsLikeSafetensors(const std::string& start) { return start.ends_with('{'); }

// torch.save writes a zip archive, and pickle starts with its protocol's number.
bool StartsLikePickle(const std::string& start) {
  if (start.empty() || StartsLikeSafetensors(start)) return false;
  return start.starts_with("PK\3\4") || (start[0] == '\x80' && start[1] >= 2 && start[1] <= 5);
}

absl::Status Refusal(const fs::path& path, const fs::path& name, const char* way_out) {
  return Invalid("%s: pickle checkpoints such as %s are not read; export safetensors %s",
                 ShownPath(path), Quoted(name.native()), way_out);
}

}  // namespace

absl::Status RefusePickle(const fs::path& path) {
  std::error_code error;
  if (fs::is_regular_file(path, error)) {
    if (!StartsLikePickle(StartOf(path))) return absl::OkStatus();
    const char* way_out = WayOut(path.filename());
    return Refusal(path, path.filename(), way_out != nullptr ? way_out : kFromTrainer);
  }
  std::vector<fs::path> pickles;
  for (fs::directory_iterator entry(path, error), end; !error && entry != end;
       entry.increment(error)) {
    const fs::path name = entry->path().filename();
    if (name.extension() == ".safetensors" || name == kIndexFile) {
      return absl::OkStatus();
    }
    // Paddle keeps the name .distcp when it writes safetensors.
    if (WayOut(name) != nullptr && !StartsLikeSafetensors(StartOf(entry->path()))) {
      pickles.push_back(name);
    }
  }
  if (pickles.empty()) return absl::OkStatus();
  // Weights in a .bin come before the optimizer.pt beside them.
  const fs::path& name = *std::ranges::min_element(
      pickles, {}, [](const fs::path& each) { return std::pair(each.extension(), each); });
  return Refusal(path, name, WayOut(name));
}

}  // namespace lockstep
