// Multi-scale deformable attention, with the softmax and the location arithmetic fused in.
//
//   value [B,S,H,C]   offsets [B,Q,H,L,P,2]   logits [B,Q,H,L*P]   references [B,Q,L] of (x, y, scale x, scale y)
//   location = reference.xy + offset * reference.scale, normalised;   weight = softmax(logits)
//
// A team of four lanes serves one (query, head). Each lane works out the samples of every fourth level and shares them
// by shuffles, and each holds a quarter of the channels: with 32 channels of 16 bits, one 16-byte load a corner.
//
// cuda_kernels.py defines these in front of this file:
//   FLOAT32, FLOAT16, BFLOAT16         one of them is 1: the type of every tensor but the references
//   HEADS, CHANNELS, LEVELS, POINTS    H, C, L and P
//   LANES, THREADS, HEADS_PER_BLOCK    the launch geometry
//   LEVEL_PARAMETERS, LEVEL_TABLE      each Level's fields as kernel parameters, and those as an array initialiser
//   PLUGIN                             1 for TensorRT's entry point alone, 0 for torch's four

static_assert(LANES == 4, "the shuffles are written for teams of four");

typedef unsigned int Word;

constexpr Word WHOLE_WARP = 0xffffffffu;
constexpr int TEAMS = THREADS / LANES;                // in a block
constexpr int ROUNDS = (LEVELS + LANES - 1) / LANES;  // levels that one lane works out
constexpr int TOKEN_STRIDE = HEADS * CHANNELS;
// A lane's share of a head's channels is CHUNKS runs of WIDTH neighbours, each at most 16 bytes.
constexpr int WIDTH = CHANNELS % 32 == 0 && !FLOAT32 ? 8 : CHANNELS % 16 == 0 ? 4 : CHANNELS % 8 == 0 ? 2 : 1;
constexpr int CHUNKS = (CHANNELS + LANES * WIDTH - 1) / (LANES * WIDTH);
constexpr int SHARE = CHUNKS * WIDTH;

// ---- Number formats. A Word holds two 16-bit numbers, the first in its low half. ----

#if FLOAT16 && defined(__CUDA_ARCH__)  // the tests' host build brings its own
__device__ inline float2 unpack(Word pair) {
  float2 result;
  asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
      : "=f"(result.x), "=f"(result.y) : "r"(pair));
  return result;
}

__device__ inline Word pack(float first, float second) {
  Word pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
#else
  asm("{.reg .f16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high};}"
      : "=r"(pair) : "f"(first), "f"(second));
#endif
  return pair;
}

__device__ inline Word multiply_add_pairs(Word left, Word right, Word total) {
  asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(total) : "r"(left), "r"(right));
  return total;
}
#elif BFLOAT16
__device__ inline float2 unpack(Word pair) {
  return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u));
}

__device__ inline Word round_to_bfloat16(float number) {  // to nearest, ties to even
  Word bits = __float_as_uint(number);
  return number != number ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

__device__ inline Word pack(float first, float second) {
#if __CUDA_ARCH__ >= 800
  Word pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
#else
  return round_to_bfloat16(first) | round_to_bfloat16(second) << 16;
#endif
}
#endif

// The widest access that a run of this many bytes allows, when it starts at a multiple of its own length.
__device__ constexpr int alignment(int bytes) { return (bytes & -bytes) < 16 ? (bytes & -bytes) : 16; }

// Run<N> is N neighbouring numbers as they lie in memory. Copying one compiles to the widest accesses possible.
#if FLOAT32
typedef float Number;

template <int N>
struct alignas(alignment(4 * N)) Run {
  float numbers[N];
  __device__ void read(float* to) const {
    for (int i = 0; i < N; i++) to[i] = numbers[i];
  }
  __device__ void write(const float* from) {
    for (int i = 0; i < N; i++) numbers[i] = from[i];
  }
};
#else
typedef unsigned short Number;

template <int N, bool EVEN = N % 2 == 0>
struct alignas(alignment(2 * N)) Run {
  Word pairs[N / 2];
  __device__ void read(float* to) const {
    for (int i = 0; i < N / 2; i++) {
      float2 pair = unpack(pairs[i]);
      to[2 * i] = pair.x;
      to[2 * i + 1] = pair.y;
    }
  }
  __device__ void write(const float* from) {
    for (int i = 0; i < N / 2; i++) pairs[i] = pack(from[2 * i], from[2 * i + 1]);
  }
};

template <int N>
struct Run<N, false> {
  Number numbers[N];
  __device__ void read(float* to) const {
    for (int i = 0; i < N; i++) to[i] = unpack(numbers[i]).x;
  }
  __device__ void write(const float* from) {
    for (int i = 0; i < N; i++) numbers[i] = (Number)pack(from[i], 0.f);
  }
};
#endif

template <int N>
__device__ inline void load(const Number* from, float* to) {
  Run<N> run = *reinterpret_cast<const Run<N>*>(from);
  run.read(to);
}

template <int N>
__device__ inline void store(Number* to, const float* from) {
  Run<N> run;
  run.write(from);
  if constexpr (sizeof(run) == sizeof(uint4)) {  // left to itself, the compiler splits some of these into four
    uint4 whole;
    memcpy(&whole, &run, sizeof(run));
    __stwb(reinterpret_cast<uint4*>(to), whole);
  } else {
    *reinterpret_cast<Run<N>*>(to) = run;
  }
}

// ---- A lane's share of one head's channels. ----

__device__ inline int own_lane() { return threadIdx.x % LANES; }
__device__ inline int first_channel(int chunk) { return (chunk * LANES + own_lane()) * WIDTH; }
__device__ inline bool holds(int chunk) { return SHARE * LANES == CHANNELS || first_channel(chunk) < CHANNELS; }

__device__ inline void load_share(const Number* head, float* share) {
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk++) {
    for (int i = 0; i < WIDTH; i++) share[chunk * WIDTH + i] = 0.f;
    if (holds(chunk)) load<WIDTH>(head + first_channel(chunk), share + chunk * WIDTH);
  }
}

__device__ inline void store_share(Number* head, const float* share) {
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk++)
    if (holds(chunk)) store<WIDTH>(head + first_channel(chunk), share + chunk * WIDTH);
}

__device__ inline void add_share_atomically(float* head, float scale, const float* share) {
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk++) {
    if (!holds(chunk)) continue;
    float* to = head + first_channel(chunk);
    const float* from = share + chunk * WIDTH;
#if __CUDA_ARCH__ >= 900
    if constexpr (WIDTH % 4 == 0) {
#pragma unroll
      for (int i = 0; i < WIDTH; i += 4)
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to + i), "f"(scale * from[i]),
                     "f"(scale * from[i + 1]), "f"(scale * from[i + 2]), "f"(scale * from[i + 3]) : "memory");
    } else
#endif
    {
#pragma unroll
      for (int i = 0; i < WIDTH; i++) atomicAdd(to + i, scale * from[i]);
    }
  }
}

// ---- Teamwork. Every lane of a warp must reach each of these. ----

template <typename T>
__device__ inline T from_lane(int lane, T own) { return __shfl_sync(WHOLE_WARP, own, lane, LANES); }

__device__ inline float exchange(float own, int distance) { return __shfl_xor_sync(WHOLE_WARP, own, distance); }

__device__ inline float team_sum(float own) {
  own += exchange(own, 1);
  return own + exchange(own, 2);
}

__device__ inline float team_maximum(float own) {
  own = fmaxf(own, exchange(own, 1));
  return fmaxf(own, exchange(own, 2));
}

// Lane i gets the team's sum of parts[i], for three shuffles instead of eight.
__device__ inline float team_sum_for_each_lane(const float* parts) {
  bool high = own_lane() & 2, odd = own_lane() & 1;
  float for_even = (high ? parts[2] : parts[0]) + exchange(high ? parts[0] : parts[2], 2);
  float for_odd = (high ? parts[3] : parts[1]) + exchange(high ? parts[1] : parts[3], 2);
  return (odd ? for_odd : for_even) + exchange(odd ? for_even : for_odd, 1);
}

// ---- Where samples fall. Corners are numbered 0 to 3: top left, top right, bottom left, bottom right. ----

// A cell is the square between four pixel centres; a level has (height + 1) x (width + 1) of them, counting the rim.
struct Level {
  int height, width, first_token, first_list, lists_per_cell;
};

// Indexing the table with a variable would move it from registers to local memory.
__device__ inline Level select_level(const Level* levels, int index) {
  Level selected = levels[0];
#pragma unroll
  for (int level = 1; level < LEVELS; level++)
    if (level == index) selected = levels[level];
  return selected;
}

__device__ inline bool within(int index, int size) { return (Word)index < (Word)size; }

struct Sample {
  int left, top;                  // of its cell; may be outside the map
  float fraction_x, fraction_y;   // within its cell
  float columns[2], rows[2];      // 1 for each that is inside the map, otherwise 0
  int corners;                    // clamped into the map: top left token << 2 | step down << 1 | step right

  __device__ float inside(int corner) const { return columns[corner & 1] * rows[corner >> 1]; }
  __device__ bool touches_map() const { return columns[0] + columns[1] > 0.f && rows[0] + rows[1] > 0.f; }
};

// Corners are clamped into the map and masked, so loads need no branch. fmaxf sends NaN outside the map.
__device__ inline Sample locate(float4 reference, const float* offset, Level level) {
  float x = fminf(fmaxf((reference.x + offset[0] * reference.z) * level.width - .5f, -2.f), level.width + 1.f);
  float y = fminf(fmaxf((reference.y + offset[1] * reference.w) * level.height - .5f, -2.f), level.height + 1.f);
  Sample sample;
  sample.left = (int)floorf(x);
  sample.top = (int)floorf(y);
  sample.fraction_x = x - sample.left;
  sample.fraction_y = y - sample.top;
  for (int i = 0; i < 2; i++) {
    sample.columns[i] = within(sample.left + i, level.width);
    sample.rows[i] = within(sample.top + i, level.height);
  }
  int left = min(max(sample.left, 0), level.width - 1), right = min(max(sample.left + 1, 0), level.width - 1);
  int top = min(max(sample.top, 0), level.height - 1), bottom = min(max(sample.top + 1, 0), level.height - 1);
  sample.corners = (level.first_token + top * level.width + left) << 2 | (bottom - top) << 1 | (right - left);
  return sample;
}

// How many numbers into its image a corner's token starts.
__device__ inline int corner_start(int corners, int corner, int width) {
  int step = corners & corner;
  return ((corners >> 2) + (step >> 1) * width + (step & 1)) * TOKEN_STRIDE;
}

__device__ inline float bilinear(int corner, float weight, float fraction_x, float fraction_y) {
  return weight * (corner & 2 ? fraction_y : 1.f - fraction_y) * (corner & 1 ? fraction_x : 1.f - fraction_x);
}

// The (query, head) that this thread's team serves, and the lane's own levels of it. A block takes HEADS_PER_BLOCK
// neighbouring heads of consecutive queries, whose samples lie close together. The grid is one-dimensional because
// its other dimensions stop at 65,535.
struct Work {
  int image, query, head;
  bool live;   // teams past the last query repeat it, to take part in shuffles, but write nothing
  size_t row;  // index into [B,Q,H]
  float4 references[ROUNDS];
  float offsets[ROUNDS][POINTS * 2], weights[ROUNDS][POINTS];

  __device__ static int level(int round) { return round * LANES + own_lane(); }
  __device__ static bool owns_level(int round) { return LEVELS % LANES == 0 || level(round) < LEVELS; }

  __device__ Work(const Number* all_offsets, const Number* all_logits, const float4* all_references, int queries) {
    constexpr int HEAD_GROUPS = HEADS / HEADS_PER_BLOCK, QUERIES_PER_BLOCK = TEAMS / HEADS_PER_BLOCK;
    Word team = threadIdx.x / LANES, tile = blockIdx.x / HEAD_GROUPS;
    Word tiles_per_image = (queries + QUERIES_PER_BLOCK - 1) / QUERIES_PER_BLOCK;
    image = tile / tiles_per_image;
    query = tile % tiles_per_image * QUERIES_PER_BLOCK + team / HEADS_PER_BLOCK;
    head = blockIdx.x % HEAD_GROUPS * HEADS_PER_BLOCK + team % HEADS_PER_BLOCK;
    live = query < queries;
    query = min(query, queries - 1);
    size_t batch_query = (size_t)image * queries + query;
    row = batch_query * HEADS + head;

#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      int source = owns_level(round) ? level(round) : LEVELS - 1;  // a spare lane repeats a level, with no weight
      references[round] = all_references[batch_query * LEVELS + source];
      load<POINTS * 2>(all_offsets + (row * LEVELS + source) * POINTS * 2, offsets[round]);
      load<POINTS>(all_logits + (row * LEVELS + source) * POINTS, weights[round]);
    }
    softmax();
  }

  __device__ void softmax() {
    float largest = weights[0][0], total = 0.f;
#pragma unroll
    for (int round = 0; round < ROUNDS; round++)
      for (int point = 0; point < POINTS; point++) largest = fmaxf(largest, weights[round][point]);
    largest = team_maximum(largest);
#pragma unroll
    for (int round = 0; round < ROUNDS; round++)
      for (int point = 0; point < POINTS; point++)
        total += weights[round][point] = owns_level(round) ? __expf(weights[round][point] - largest) : 0.f;
    total = team_sum(total);
#pragma unroll
    for (int round = 0; round < ROUNDS; round++)
      for (int point = 0; point < POINTS; point++) weights[round][point] = __fdividef(weights[round][point], total);
  }

  // Where this head's channels of the image's first token lie in [B,S,H,C].
  __device__ size_t first_value(int tokens) const { return ((size_t)image * tokens * HEADS + head) * CHANNELS; }
};

// ---- Forward ----

// Adds the sample that each lane of the team has worked out, in this round, to the lane's share of the output.
#if FLOAT16 && CHANNELS % 8 == 0
// Up to 16 corners are summed in pairs of halves, which saves converting each; their weights add up to 1 at most.
__device__ inline void add_samples(const Number* value, const Level* levels, int round, int own_corners,
                                   const float* own_weights, float* total) {
  Word own_rows[2] = {pack(own_weights[0], own_weights[1]), pack(own_weights[2], own_weights[3])};
  Word sums[SHARE / 2] = {};
#pragma unroll
  for (int lane = 0; lane < LANES; lane++) {
    if (round * LANES + lane >= LEVELS) continue;
    int corners = from_lane(lane, own_corners), width = levels[round * LANES + lane].width;
    Word rows[2] = {from_lane(lane, own_rows[0]), from_lane(lane, own_rows[1])};
#pragma unroll
    for (int corner = 0; corner < 4; corner++) {
      Word weight_twice = __byte_perm(rows[corner >> 1], 0, corner & 1 ? 0x3232 : 0x1010);
      const Number* head = value + corner_start(corners, corner, width);
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; chunk++) {
        Run<WIDTH> run = *reinterpret_cast<const Run<WIDTH>*>(head + first_channel(chunk));
        Word* sum = sums + chunk * WIDTH / 2;
        for (int i = 0; i < WIDTH / 2; i++) sum[i] = multiply_add_pairs(run.pairs[i], weight_twice, sum[i]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < SHARE / 2; i++) {
    float2 pair = unpack(sums[i]);
    total[2 * i] += pair.x;
    total[2 * i + 1] += pair.y;
  }
}
#else
__device__ inline void add_samples(const Number* value, const Level* levels, int round, int own_corners,
                                   const float* own_weights, float* total) {
#pragma unroll
  for (int lane = 0; lane < LANES; lane++) {
    if (round * LANES + lane >= LEVELS) continue;
    int corners = from_lane(lane, own_corners), width = levels[round * LANES + lane].width;
#pragma unroll
    for (int corner = 0; corner < 4; corner++) {
      float weight = from_lane(lane, own_weights[corner]), features[SHARE];
      load_share(value + corner_start(corners, corner, width), features);
      for (int i = 0; i < SHARE; i++) total[i] += weight * features[i];
    }
  }
}
#endif

__device__ inline void attend(const Number* value, const Number* offsets, const Number* logits,
                              const float4* references, Number* output, int tokens, int queries, const Level* levels) {
  const Work work(offsets, logits, references, queries);
  value += work.first_value(tokens);
  float total[SHARE] = {};
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) {
    Level level = select_level(levels, work.level(round));
#pragma unroll
    for (int point = 0; point < POINTS; point++) {
      Sample sample = locate(work.references[round], work.offsets[round] + 2 * point, level);
      float weights[4];
#pragma unroll
      for (int corner = 0; corner < 4; corner++)
        weights[corner] =
            bilinear(corner, work.weights[round][point], sample.fraction_x, sample.fraction_y) * sample.inside(corner);
      add_samples(value, levels, round, sample.corners, weights, total);
    }
  }
  if (work.live) store_share(output + work.row * CHANNELS, total);
}

#if PLUGIN
// TensorRT passes a plugin its inputs, then its scalars, then its outputs. The levels' sizes follow from the image's,
// and so arrive as a tensor: `shapes` is [L,2], heights and widths.
extern "C" __global__ __launch_bounds__(THREADS) void plugin_forward(
    const Number* __restrict__ value, const Number* __restrict__ offsets, const Number* __restrict__ logits,
    const float4* __restrict__ references, const int* __restrict__ shapes, int tokens, int queries,
    Number* __restrict__ output) {
  Level levels[LEVELS];
  int first_token = 0;
#pragma unroll
  for (int level = 0; level < LEVELS; level++) {
    levels[level] = Level{shapes[2 * level], shapes[2 * level + 1], first_token, 0, 0};
    first_token += levels[level].height * levels[level].width;
  }
  attend(value, offsets, logits, references, output, tokens, queries, levels);
}
#else
extern "C" __global__ __launch_bounds__(THREADS) void forward(
    const Number* __restrict__ value, const Number* __restrict__ offsets, const Number* __restrict__ logits,
    const float4* __restrict__ references, Number* __restrict__ output, int tokens, int queries, LEVEL_PARAMETERS) {
  const Level levels[] = LEVEL_TABLE;
  attend(value, offsets, logits, references, output, tokens, queries, levels);
}

// ---- Backward ----

// Holding the usual shape to 80 registers spills a few words but lets a third block share a multiprocessor.
// Larger shapes would spill too much.
constexpr int RESIDENT_BLOCKS = SHARE <= 8 && ROUNDS * POINTS <= 4 ? 3 : 1;

// The gradients of offsets, logits and references ([B,Q,H,L]: the caller adds up the heads). The value gradient is
// left to `deposit(work, round, point, level, sample, gradient)`, which every lane calls with each of its samples.
template <typename Deposit>
__device__ inline void differentiate(const Number* value, const Number* offsets, const Number* logits,
                                     const float4* references, const Number* grad_output, Number* grad_offsets,
                                     Number* grad_logits, float4* grad_references, int tokens, int queries,
                                     const Level* levels, Deposit deposit) {
  const Work work(offsets, logits, references, queries);
  value += work.first_value(tokens);
  float gradient[SHARE], grad_weights[ROUNDS][POINTS], mean = 0.f;
  load_share(grad_output + work.row * CHANNELS, gradient);

#pragma unroll
  for (int round = 0; round < ROUNDS; round++) {
    Level level = select_level(levels, work.level(round));
    float4 reference = work.references[round], grad_reference = make_float4(0.f, 0.f, 0.f, 0.f);
    float grad_offset[POINTS * 2];
#pragma unroll
    for (int point = 0; point < POINTS; point++) {
      const float* offset = work.offsets[round] + 2 * point;
      Sample sample = locate(reference, offset, level);

      // The output's gradient times each corner's features: first this lane's channels of the whole team's samples,
      // then all channels of this lane's sample.
      float parts[4][LANES] = {}, dots[4];
#pragma unroll
      for (int lane = 0; lane < LANES; lane++) {
        if (round * LANES + lane >= LEVELS) continue;
        int corners = from_lane(lane, sample.corners), width = levels[round * LANES + lane].width;
#pragma unroll
        for (int corner = 0; corner < 4; corner++) {
          float features[SHARE];
          load_share(value + corner_start(corners, corner, width), features);
          for (int i = 0; i < SHARE; i++) parts[corner][lane] += gradient[i] * features[i];
        }
      }
      deposit(work, round, point, level, sample, gradient);
#pragma unroll
      for (int corner = 0; corner < 4; corner++)
        dots[corner] = team_sum_for_each_lane(parts[corner]) * sample.inside(corner);

      float weight = work.weights[round][point], top_slope = dots[1] - dots[0], bottom_slope = dots[3] - dots[2];
      float top = dots[0] + sample.fraction_x * top_slope, bottom = dots[2] + sample.fraction_x * bottom_slope;
      grad_weights[round][point] = top + sample.fraction_y * (bottom - top);
      mean += weight * grad_weights[round][point];
      float grad_x = weight * (top_slope + sample.fraction_y * (bottom_slope - top_slope)) * level.width;
      float grad_y = weight * (bottom - top) * level.height;
      grad_offset[2 * point] = grad_x * reference.z;
      grad_offset[2 * point + 1] = grad_y * reference.w;
      grad_reference.x += grad_x;
      grad_reference.y += grad_y;
      grad_reference.z += grad_x * offset[0];
      grad_reference.w += grad_y * offset[1];
    }
    if (work.live && work.owns_level(round)) {
      size_t index = work.row * LEVELS + work.level(round);
      store<POINTS * 2>(grad_offsets + index * POINTS * 2, grad_offset);
      grad_references[index] = grad_reference;
    }
  }

  mean = team_sum(mean);
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) {
    float grad_logit[POINTS];
    for (int point = 0; point < POINTS; point++)
      grad_logit[point] = work.weights[round][point] * (grad_weights[round][point] - mean);
    if (work.live && work.owns_level(round))
      store<POINTS>(grad_logits + (work.row * LEVELS + work.level(round)) * POINTS, grad_logit);
  }
}

// For few queries, as in a decoder: every sample adds straight to its four corners of the zeroed value gradient.
extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void backward_scatter(
    const Number* __restrict__ value, const Number* __restrict__ offsets, const Number* __restrict__ logits,
    const float4* __restrict__ references, const Number* __restrict__ grad_output, Number* __restrict__ grad_offsets,
    Number* __restrict__ grad_logits, float4* __restrict__ grad_references, float* __restrict__ grad_value,
    int tokens, int queries, LEVEL_PARAMETERS) {
  const Level levels[] = LEVEL_TABLE;
  auto scatter = [&](const Work& work, int round, int point, Level, const Sample& sample, const float* gradient) {
#pragma unroll
    for (int lane = 0; lane < LANES; lane++) {
      if (round * LANES + lane >= LEVELS) continue;
      int corners = from_lane(lane, sample.corners), width = levels[round * LANES + lane].width;
#pragma unroll
      for (int corner = 0; corner < 4; corner++) {
        float own = bilinear(corner, work.weights[round][point], sample.fraction_x, sample.fraction_y);
        float weight = from_lane(lane, own * sample.inside(corner));
        float* head = grad_value + work.first_value(tokens) + corner_start(corners, corner, width);
        if (work.live && weight != 0.f) add_share_atomically(head, weight, gradient);
      }
    }
  };
  differentiate(value, offsets, logits, references, grad_output, grad_offsets, grad_logits, grad_references, tokens,
                queries, levels, scatter);
}

// One sample in a linked list. Its index into [Q,L,P] says which query it came from.
struct alignas(16) Link {
  int next;  // -1 ends the list
  float weight, fraction_x, fraction_y;
};

// For many queries, as in an encoder, where many samples share a cell: each pushes itself onto a list of its cell.
// That is one integer exchange, where scattering costs 4 * C float atomics. `firsts` [B,H,lists] starts as all -1.
extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void backward_link(
    const Number* __restrict__ value, const Number* __restrict__ offsets, const Number* __restrict__ logits,
    const float4* __restrict__ references, const Number* __restrict__ grad_output, Number* __restrict__ grad_offsets,
    Number* __restrict__ grad_logits, float4* __restrict__ grad_references, int* __restrict__ firsts,
    Link* __restrict__ links, int lists, int tokens, int queries, LEVEL_PARAMETERS) {
  const Level levels[] = LEVEL_TABLE;
  auto push = [&](const Work& work, int round, int point, Level level, const Sample& sample, const float*) {
    if (!work.live || !work.owns_level(round) || !sample.touches_map()) return;
    size_t image_head = (size_t)work.image * HEADS + work.head;
    int cell = (sample.top + 1) * (level.width + 1) + sample.left + 1;
    int list = level.first_list + cell * level.lists_per_cell + work.query % level.lists_per_cell;
    int index = (work.query * LEVELS + work.level(round)) * POINTS + point;
    int next = atomicExch(firsts + image_head * lists + list, index);
    links[image_head * queries * LEVELS * POINTS + index] =
        Link{next, work.weights[round][point], sample.fraction_x, sample.fraction_y};
  };
  differentiate(value, offsets, logits, references, grad_output, grad_offsets, grad_logits, grad_references, tokens,
                queries, levels, push);
}

// After backward_link: a team walks one list, sums its samples in registers, and adds to the cell's corners once.
extern "C" __global__ __launch_bounds__(THREADS) void backward_gather(
    const Number* __restrict__ grad_output, const int* __restrict__ firsts, const Link* __restrict__ links,
    float* __restrict__ grad_value, int lists, int tokens, int queries, LEVEL_PARAMETERS) {
  const Level levels[] = LEVEL_TABLE;
  Word blocks_per_head = (lists + TEAMS - 1) / TEAMS;
  size_t image_head = blockIdx.x / blocks_per_head, image = image_head / HEADS, head = image_head % HEADS;
  int list = blockIdx.x % blocks_per_head * TEAMS + threadIdx.x / LANES;
  int index = list < lists ? firsts[image_head * lists + list] : -1;
  if (index < 0) return;

  links += image_head * queries * LEVELS * POINTS;
  grad_output += (image * queries * HEADS + head) * CHANNELS;
  float totals[4][SHARE] = {};
  while (index >= 0) {
    Link link = links[index];
    float gradient[SHARE];
    load_share(grad_output + (size_t)((Word)index / (LEVELS * POINTS)) * TOKEN_STRIDE, gradient);
#pragma unroll
    for (int corner = 0; corner < 4; corner++) {
      float weight = bilinear(corner, link.weight, link.fraction_x, link.fraction_y);
      for (int i = 0; i < SHARE; i++) totals[corner][i] += weight * gradient[i];
    }
    index = link.next;
  }

  int level_index = 0;
#pragma unroll
  for (int later = 1; later < LEVELS; later++) level_index += list >= levels[later].first_list;
  Level level = select_level(levels, level_index);
  int cell = (list - level.first_list) / level.lists_per_cell;
#pragma unroll
  for (int corner = 0; corner < 4; corner++) {
    int x = cell % (level.width + 1) - 1 + (corner & 1), y = cell / (level.width + 1) - 1 + (corner >> 1);
    if (!within(x, level.width) || !within(y, level.height)) continue;
    size_t token = image * tokens + level.first_token + y * level.width + x;
    add_share_atomically(grad_value + (token * HEADS + head) * CHANNELS, 1.f, totals[corner]);
  }
}
#endif  // PLUGIN
