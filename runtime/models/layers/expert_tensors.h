// The tensors of an MoE layer's routed experts, in each layout that checkpoints have.
#pragma once

#include "runtime/models/layers/linear.h"

namespace lockstep {

// Every expert has its slots on every rank, and its matrices have memory on the one that holds it.
// The result is this rank's experts.
FeedForward::Tensors DeclareExperts(Builder& builder, const Moe& moe, int layer);

}  // namespace lockstep
