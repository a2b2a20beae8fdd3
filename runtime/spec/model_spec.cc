#include "runtime/spec/model_spec.h"

#include "absl/strings/str_cat.h"
#include "runtime/spec/mtp.h"

namespace lockstep {

const IndexerSpec* LayerSpec::indexer() const {
  const auto of_mixer = [](const auto& part) -> const IndexerSpec* {
    if constexpr (requires { part.indexer; }) {
      if (part.indexer) return &*part.indexer;
    }
    return nullptr;
  };
  return std::visit(of_mixer, mixer);
}

const LayerSpec& ModelSpec::layer(int index) const {
  return mtp && index == num_layers() ? mtp->layer : layers[index];
}

std::string ModelSpec::LayerPrefix(int index) const {
  return index < num_layers() ? absl::StrCat("model.layers.", index, ".") : MtpNamesOf(*this).layer;
}

bool ModelSpec::KeepsExpertsQuantized(int index) const {
  return mtp && index == num_layers() ? mtp->experts_are_kept : quantization.keeps(index);
}

RoutesShape ModelSpec::routes() const {
  const Moe* moe = First<Moe>();
  if (moe == nullptr) return {};
  return {static_cast<int>(std::ranges::count_if(layers, &LayerSpec::Find<Moe>)), moe->experts,
          moe->rule.top_k};
}

bool ModelSpec::has_qk_norm() const {
  return std::ranges::any_of(layers, [](const LayerSpec& layer) {
    const Gqa* gqa = layer.Find<Gqa>();
    return gqa != nullptr ? gqa->qk_norm : layer.Find<GatedDeltaNet>() == nullptr;
  });
}

}  // namespace lockstep
