// The gated delta rule. A block takes some columns of one head's state through one sequence.
//
// Order: every sum is a warp sum of fused multiply-adds, as delta_rule.cuh deals it out.
// Rounding: beta and the output are rounded to the activation type. The rest is fp32.
// Free to vary: the columns of a block, the tiles of tokens, and which kernel has a sequence.
//
// The decode kernel has the first wave's sequences of one token. It is bound by memory, and reads
// and writes each state once. The prefill kernel has the others, and is bound by the chain from one
// token to the next, so half of its warps do nothing else.

#include <algorithm>

#include "kernels/cuda/delta_rule.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kStateWarps = 4;

__device__ __forceinline__ bool IsDecode(const RecurrentSequence& sequence) {
  return sequence.tokens == 1 && sequence.wave == 0;
}

// The part of the states that a block has, where a lane has kCols columns.
template <int kCols>
struct Slice {
  static constexpr int kWidth = kStateWarps * kColumnGroups * kCols;

  static LS_HOST_DEVICE int PerHead(const DeltaRuleArgs& args) {
    return CeilDiv(args.value_dim(), kWidth);
  }

  __device__ __forceinline__ Slice(const DeltaRuleArgs& args, int index)
      : head(index / PerHead(args)),
        key_head(head / (args.value_heads() / args.key_heads())),
        first(index % PerHead(args) * kWidth),
        width(min(kWidth, args.value_dim() - first)),
        first_value(head * args.value_dim() + first) {}

  // This lane's first column, among the slice's. Either all lanes of a warp are within the width or
  // none is.
  static __device__ __forceinline__ int Column() {
    static_assert(kWidthMultiple % (kColumnGroups * kCols) == 0);
    return (Warp() * kColumnGroups + Lane() % kColumnGroups) * kCols;
  }

  int head;
  int key_head;
  int first;  // column of the head
  int width;
  int first_value;  // column of v and of `out`
};

// Heads of kMaxStateDim have kernels of their own, which test no key against the size.
template <bool kFullKeys>
__device__ __forceinline__ int KeyDim(const DeltaRuleArgs& args) {
  return kFullKeys ? kMaxStateDim : args.key_dim;
}

using DecodeSlice = Slice<kQuad>;

struct DecodeShared {
  StagedHead q;
  StagedHead k;
  Gates gates;
};

template <typename T, bool kFullKeys>
__global__ void __launch_bounds__(kStateWarps* kWarpSize, 4) DecodeKernel(DeltaRuleArgs args) {
  AwaitEarlierKernels();
  const int slices = args.value_heads() * DecodeSlice::PerHead(args);
  const RecurrentSequence sequence = args.batch.sequences[static_cast<int>(blockIdx.x) / slices];
  if (!IsDecode(sequence)) return;
  const DecodeSlice slice(args, static_cast<int>(blockIdx.x) % slices);
  const int key_dim = KeyDim<kFullKeys>(args);
  const int token = sequence.first_token;
  const int col = DecodeSlice::Column();

  // The state is on its way while the token is staged.
  StatePart<kQuad> state(args, key_dim, slice.head, slice.first + col);
  Quad v{};
  if (col < slice.width) {
    state.Load(args.states, sequence.start);
    v = LoadWholeQuad(static_cast<const T*>(args.v.Address(token, slice.first_value + col)));
  }
  DecodeShared& shared = *SharedMemory<DecodeShared>();
  if (Warp() == 0) {
    shared.k.partials[Lane()] = NormalizedKey(LoadHead<T>(args.k, token, slice.key_head, key_dim));
  } else if (Warp() == 1) {
    shared.q.partials[Lane()] =
        NormalizedQuery(LoadHead<T>(args.q, token, slice.key_head, key_dim), key_dim);
  } else if (Thread() == 2 * kWarpSize) {
    shared.gates = GatesOf(args, token, slice.head);
  }
  __syncthreads();
  if (col >= slice.width) return;

  const Gates gates = shared.gates;
  state.Update(shared.k, {v[0], v[1], v[2], v[3]}, gates);
  if (gates.store != kNoRow) state.Store(args.states, gates.store);
  const Columns<kQuad> out = SumOverResidues(state.Read(shared.q));
  if (Residue() != 0) return;
  StoreWholeQuad(static_cast<T*>(args.out.Address(token, slice.first_value + col)),
                 {out[0], out[1], out[2], out[3]});
}

// With two columns a lane, 32 heads of 128 make 128 blocks: one for nearly every SM of an H100.
constexpr int kPrefillCols = 2;
using PrefillSlice = Slice<kPrefillCols>;
static_assert(PrefillSlice::kWidth == kWarpSize, "a staging warp has a lane for each column");

constexpr int kStagingWarps = 4;
constexpr int kPrefillThreads = (kStateWarps + kStagingWarps) * kWarpSize;
constexpr int kTokensPerWarp = 4;
constexpr int kTileTokens = kStagingWarps * kTokensPerWarp;
// The grid has room for this many sequences at once. With more, a block takes several in turn.
constexpr int kMaxPrefillsAtOnce = 16;

// A token in shared memory. One staging warp fills it, and later turns `shares` into the output.
struct StagedToken {
  StagedHead q;
  StagedHead k;
  float v[PrefillSlice::kWidth];
  // The padding puts the shares of four residues in different banks.
  float shares[kResidues][PrefillSlice::kWidth + kColumnGroups * kPrefillCols];
  Gates gates;
};

struct PrefillShared {
  StagedToken tiles[2][kTileTokens];
};
static_assert(sizeof(PrefillShared) <= kPortableSharedBytes);

struct PrefillParams {
  DeltaRuleArgs args;
  int wave;
};

// A warp stages up to kTokensPerWarp tokens from `first` on, of which `count` exist.
template <typename T>
__device__ __forceinline__ void Stage(const DeltaRuleArgs& args, const PrefillSlice& slice,
                                      int key_dim, int first, int count, StagedToken* staged) {
  if (count <= 0) return;
  // All loads come first, so that they are in flight together.
  Quad q[kTokensPerWarp], k[kTokensPerWarp];
  float v[kTokensPerWarp];
#pragma unroll
  for (int i = 0; i < kTokensPerWarp; ++i) {
    const int token = first + min(i, count - 1);
    q[i] = LoadHead<T>(args.q, token, slice.key_head, key_dim);
    k[i] = LoadHead<T>(args.k, token, slice.key_head, key_dim);
    const T* values = static_cast<const T*>(args.v.Address(token, slice.first_value));
    v[i] = ToFloat(values[min(Lane(), slice.width - 1)]);
  }
  if (Lane() < min(count, kTokensPerWarp)) {
    staged[Lane()].gates = GatesOf(args, first + Lane(), slice.head);
  }
#pragma unroll
  for (int i = 0; i < kTokensPerWarp; ++i) {
    if (i >= count) break;
    staged[i].q.partials[Lane()] = NormalizedQuery(q[i], key_dim);
    staged[i].k.partials[Lane()] = NormalizedKey(k[i]);
    staged[i].v[Lane()] = v[i];
  }
}

// The same warp ends the warp sums of those tokens' outputs, a lane a column.
__device__ __forceinline__ void Finish(const DeltaRuleArgs& args, const PrefillSlice& slice,
                                       int first, int count, const StagedToken* staged) {
  if (Lane() >= slice.width) return;
  for (int i = 0; i < min(count, kTokensPerWarp); ++i) {
    const auto pair = [&](int r) {
      return staged[i].shares[r][Lane()] + staged[i].shares[r + 4][Lane()];
    };
    const float sum = (pair(0) + pair(2)) + (pair(1) + pair(3));
    args.out.Set(first + i, slice.first_value + Lane(), sum + 0.0f);
  }
}

__device__ __forceinline__ void Advance(const Matrix& states, int count, StagedToken* staged,
                                        StatePart<kPrefillCols>& state) {
  using Row = Columns<kPrefillCols>;
  const int col = PrefillSlice::Column();
  for (int i = 0; i < min(count, kTileTokens); ++i) {
    StagedToken& token = staged[i];
    const Gates gates = token.gates;
    state.Update(token.k, *reinterpret_cast<const Row*>(token.v + col), gates);
    *reinterpret_cast<Row*>(token.shares[Residue()] + col) = state.Read(token.q);
    if (gates.store != kNoRow) state.Store(states, gates.store);
  }
}

template <typename T, bool kFullKeys>
__global__ void __launch_bounds__(kPrefillThreads, 2) PrefillKernel(PrefillParams params) {
  AwaitEarlierKernels();
  const DeltaRuleArgs& args = params.args;
  const PrefillSlice slice(args, static_cast<int>(blockIdx.x));
  const int key_dim = KeyDim<kFullKeys>(args);
  PrefillShared& shared = *SharedMemory<PrefillShared>();
  const auto is_ours = [&](int i) {
    const RecurrentSequence& sequence = args.batch.sequences[i];
    return sequence.wave == params.wave && sequence.tokens > 0 && !IsDecode(sequence) ? 1 : 0;
  };
  const bool stages = Warp() >= kStateWarps;
  const bool holds_state = !stages && PrefillSlice::Column() < slice.width;

  for (int item = static_cast<int>(blockIdx.y);; item += static_cast<int>(gridDim.y)) {
    const int owner = FindItem(item, args.batch.num_sequences, is_ours).owner;
    if (owner < 0) return;
    const RecurrentSequence sequence = args.batch.sequences[owner];
    StatePart<kPrefillCols> state(args, key_dim, slice.head, slice.first + PrefillSlice::Column());
    if (holds_state) state.Load(args.states, sequence.start);

    // In round r, tile r is staged in the place of tile r - 2, while tile r - 1 advances the state.
    const int tiles = CeilDiv(sequence.tokens, kTileTokens);
    for (int round = 0; round < tiles + 2; ++round) {
      if (stages) {
        const int mine = (Warp() - kStateWarps) * kTokensPerWarp;
        StagedToken* staged = shared.tiles[round % 2] + mine;
        const int next = round * kTileTokens + mine;
        const int done = next - 2 * kTileTokens;
        if (round >= 2) {
          Finish(args, slice, sequence.first_token + done, sequence.tokens - done, staged);
        }
        Stage<T>(args, slice, key_dim, sequence.first_token + next, sequence.tokens - next, staged);
      } else if (holds_state && round >= 1) {
        Advance(args.states, sequence.tokens - (round - 1) * kTileTokens,
                shared.tiles[(round - 1) % 2], state);
      }
      __syncthreads();
    }
  }
}

template <typename T, bool kFullKeys>
void Launch(Stream& stream, const DeltaRuleArgs& args) {
  const RecurrentBatch& batch = args.batch;
  const int heads = args.value_heads();
  if (MayHaveDecodes(args.q.rows, batch.num_sequences, batch.max_tokens)) {
    stream.Launch(kFullKeys ? "DeltaRule/decode/128" : "DeltaRule/decode/any",
                  DecodeKernel<T, kFullKeys>,
                  LaunchShape{.blocks = batch.num_sequences * heads * DecodeSlice::PerHead(args),
                              .threads = kStateWarps * kWarpSize,
                              .shared_bytes = sizeof(DecodeShared)},
                  args);
  }
  for (int wave = batch.max_tokens > 1 ? 0 : 1; wave < batch.waves; ++wave) {
    stream.Launch(kFullKeys ? "DeltaRule/prefill/128" : "DeltaRule/prefill/any",
                  PrefillKernel<T, kFullKeys>,
                  LaunchShape{.blocks = heads * PrefillSlice::PerHead(args),
                              .blocks_y = std::min(batch.num_sequences, kMaxPrefillsAtOnce),
                              .threads = kPrefillThreads,
                              .shared_bytes = sizeof(PrefillShared)},
                  PrefillParams{args, wave});
  }
}

template <typename T>
void LaunchForKeys(Stream& stream, const DeltaRuleArgs& args) {
  (args.key_dim == kMaxStateDim ? Launch<T, true> : Launch<T, false>)(stream, args);
}

}  // namespace

void DeltaRule(Stream& stream, const DeltaRuleArgs& args) {
  if (args.q.rows == 0) return;
  (args.q.dtype == DType::kBf16 ? LaunchForKeys<Bf16> : LaunchForKeys<float>)(stream, args);
}

}  // namespace lockstep::cuda
