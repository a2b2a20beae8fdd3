#include "runtime/spec/model_spec.h"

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
