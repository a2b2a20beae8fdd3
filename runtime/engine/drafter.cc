#include "runtime/engine/drafter.h"

namespace lockstep {

std::unique_ptr<Drafter> MakeDrafter(const ModelInfo& model) {
  switch (model.speculation.method) {
    case SpeculationOptions::Method::kNgram:
      return MakeNgramDrafter(model.speculation);
    case SpeculationOptions::Method::kMtp:
      return MakeMtpDrafter(model);
    case SpeculationOptions::Method::kNone:
      break;
  }
  return nullptr;
}

}  // namespace lockstep
