// A sample's routed experts, in the encoding of each surface. There is a row for each token but the
// last, and `first_row` leaves out those that a client has from an earlier turn.
#pragma once

#include "server/http/call.h"

namespace lockstep::http {

// Little-endian.
std::string Base64(const std::vector<int32_t>& values);

// SGLang's: int32 of the shape (rows, all layers, k), with zeros for dense layers.
std::string Int32Routes(const ModelConfig& config, const v1::Completion& completion);
// vLLM's: a .npy file of the shape (rows, MoE layers, k).
Json NpyRoutes(const ModelConfig& config, const v1::Completion& completion, int first_row);
// prime-rl's: an object that describes its data, of the shape (rows, all layers, k).
Json PrimeRlRoutes(const ModelConfig& config, const v1::Completion& completion, int first_row);

}  // namespace lockstep::http
